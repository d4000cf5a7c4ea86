"""Makes near copies of a program. Each differs in one thing that a cache's key might leave out."""

import itertools
import random
from collections.abc import Callable
from dataclasses import replace

from conformance.fuzz import table
from conformance.fuzz.drawing import (
    NUMBER_HOLES,
    OPERAND_HOLES,
    SCALAR_HOLES,
    Drawing,
    cut_at_error,
    draw_number,
    draw_values,
    rehearse,
)
from conformance.fuzz.program import LAYOUTS, Program, Step
from conformance.fuzz.running import Raised

# Most of a seed's time goes to compiling its copies.
COPIES = 3
# A seed has its program, a compiled one or the copies, and most of those again with other data.
MOST_PROGRAMS = 2 * (1 + COPIES)
# Dynamo costs as much as several eager seeds, so only one seed in this many uses it.
COMPILE_PERIOD = 10
SWAPPABLE = ("abc", "fgh", OPERAND_HOLES, SCALAR_HOLES, NUMBER_HOLES)


def _arguments(program: Program) -> list[tuple[Step, str, str]]:
    return [(step, *argument) for step in program.steps for argument in step.arguments.items()]


def swap_operands(rng: random.Random, program: Program) -> Program:
    swaps = [
        step.with_arguments({one: step.arguments[other], other: step.arguments[one]})
        for step in program.steps
        for group in SWAPPABLE
        for one, other in itertools.combinations([h for h in group if h in step.arguments], 2)
    ]
    return program.with_step(rng.choice(swaps)) if swaps else program


def change_number(rng: random.Random, program: Program) -> Program:
    numbers = table.PLAIN_NUMBERS + table.ODD_NUMBERS
    changes = [
        step.with_arguments({hole: rng.choice(["{}"] * 4 + forms).format(draw_number(rng))})
        for step, hole, text in _arguments(program)
        if hole not in table.KEYWORDS and (text in numbers or text.startswith("torch.tensor"))
        for forms in [["torch.tensor({})"] * (hole in OPERAND_HOLES)]
    ]
    return program.with_step(rng.choice(changes)) if changes else program


def change_keyword(rng: random.Random, program: Program) -> Program:
    changes = [
        step.with_arguments({hole: rng.choice(table.KEYWORDS[hole])})
        for step, hole, _ in _arguments(program)
        if hole in table.KEYWORDS
    ]
    return program.with_step(rng.choice(changes)) if changes else program


def change_values(rng: random.Random, program: Program) -> Program:
    inputs = tuple(replace(x, values=draw_values(rng, x.dtype)) for x in program.inputs)
    return replace(program, inputs=inputs)


def change_dtype(rng: random.Random, program: Program) -> Program:
    """Change one input's dtype, or that of all the inputs that share it."""
    chosen, dtype = rng.choice(program.inputs), rng.choice(list(dict.fromkeys(table.DTYPES)))
    alike = [x for x in program.inputs if x.dtype == chosen.dtype]
    for x in rng.choice([[chosen], alike]):
        values = x.values if dtype in table.FLOATS else draw_values(rng, dtype)
        program = program.with_input(replace(x, dtype=dtype, values=values))
    return program


def change_stride(rng: random.Random, program: Program) -> Program:
    return program.with_input(replace(rng.choice(program.inputs), layout=rng.choice(LAYOUTS)))


def change_alias(rng: random.Random, program: Program) -> Program:
    """Make two inputs share memory, or give a step another of the tensors before it."""
    if len(program.inputs) > 1 and rng.random() < 0.5:
        first, second = rng.choice(list(itertools.combinations(program.inputs, 2)))
        return program.with_input(replace(second, alias_of=first.name))
    names = program.names()
    changes = [
        step.with_arguments({hole: rng.choice(names[: names.index(step.name)])})
        for step, hole, text in _arguments(program)
        if text in names and hole not in SCALAR_HOLES
    ]
    return program.with_step(rng.choice(changes)) if changes else program


def change_size(rng: random.Random, program: Program) -> Program:
    """Change a size wherever it appears. The device pads a program whose sizes change."""
    sizes = [size for x in program.inputs for size in x.shape]
    if not sizes:
        return program
    change = {rng.choice(sizes): rng.choice(table.SIZES)}
    inputs = [replace(x, shape=tuple(change.get(s, s) for s in x.shape)) for x in program.inputs]
    return replace(program, inputs=tuple(inputs))


def change_mode(rng: random.Random, program: Program) -> Program:
    products = [step for step in program.steps if step.template in table.AUTOCAST_ROWS]
    if products and rng.random() < 0.6:
        mode = rng.choice(table.AUTOCAST_MODES)
        return program.with_step(replace(rng.choice(products), mode=mode))
    if rng.random() < 0.2:
        mode = rng.choice(table.GRAD_MODES)
        return program.with_step(replace(rng.choice(program.steps), mode=mode))
    return replace(program, modes=(*program.modes, rng.choice(table.PROGRAM_MODES)))


def change_results(rng: random.Random, program: Program) -> Program:
    if rng.random() < 0.5:
        return replace(program, backward=not program.backward)
    return replace(program, hidden=program.hidden ^ {rng.choice(program.steps).name})


CHANGES: dict[Callable[[random.Random, Program], Program], int] = {
    swap_operands: 3,
    change_number: 3,
    change_keyword: 3,
    change_dtype: 2,
    change_stride: 2,
    change_alias: 2,
    change_size: 3,
    change_mode: 3,
    change_results: 1,
}


def programs_of(seed: int) -> list[Program]:
    """Return a seed's program, followed by its near copies."""
    rng = random.Random(seed)
    first = Drawing(rng).finish()
    [modes] = rng.choices([(), (table.POISONED,), (table.PADDED,)], (2, 3, 1))
    first = replace(first, modes=modes)
    programs, parents = [first], [first]
    if seed % COMPILE_PERIOD == COMPILE_PERIOD - 1:
        options = f"dynamic={rng.random() < 0.25}"
        parents = [replace(first, compile_options=options)]
        programs += parents
    wanted = len(programs) + (1 if parents[0].compile_options else COPIES)
    for attempt in range(15 * COPIES):
        [change] = rng.choices(list(CHANGES), list(CHANGES.values()))
        # A swap leaves every dtype and size as it was, so it is the nearest copy of all.
        change = change if attempt else swap_operands
        parent = rng.choice([parents[0], parents[-1]])
        copy = change(rng, parent) if parent.inputs else change_number(rng, parent)
        if any(copy.text("") == known.text("") for known in programs):
            continue
        if (outcome := rehearse(copy)) is None:
            continue
        if not isinstance(outcome, Raised):
            programs.append(copy)
            parents.append(copy)
        elif rng.random() < 0.5:
            programs.append(cut_at_error(copy))
        if len(programs) == wanted:
            break
    # Other data needs no compile, so it is a cheap way to meet more special values.
    others = [change_values(rng, parent) for parent in parents if not parent.compile_options]
    return programs + [other for other in others if isinstance(rehearse(other), dict)]
