"""Draws a program at random, a step at a time, keeping the steps that the CPU accepts."""

import dataclasses
import random

from conformance.fuzz import table
from conformance.fuzz.latitude import Defined
from conformance.fuzz.oracle import is_undefined
from conformance.fuzz.program import LAYOUTS, Input, Program, Step
from conformance.fuzz.running import Layout, Outcome, Raised, load

TENSOR_HOLES, OPERAND_HOLES, SCALAR_HOLES, NUMBER_HOLES = "abcfghmi", "xy", "pq", "nk"


def is_on_device(program: Program) -> bool:
    """Report whether each step has an operand on the device, which keeps its result there."""
    names = set(program.names())
    return all("device=" in s.template or names & set(s.arguments.values()) for s in program.steps)


def rehearse(program: Program) -> Outcome | None:
    """Return what the CPU does, or None for a program that has no right answer."""
    if not is_on_device(program):
        return None
    with Defined():
        outcome = load(program)("cpu")
    return None if is_undefined(outcome) else outcome


def draw_number(rng: random.Random) -> str:
    return rng.choice(table.ODD_NUMBERS if rng.random() < 0.2 else table.PLAIN_NUMBERS)


def draw_values(rng: random.Random, dtype: str) -> tuple[float, ...]:
    # The counts are prime, so that the values seldom repeat in step with a dimension.
    count = rng.choice((7, 11, 13, 19, 23))
    if dtype == "bool":
        return tuple(rng.randrange(2) for _ in range(count))
    special: tuple[float, ...] = table.SPECIAL_INTEGERS
    plain: list[float] = [rng.randint(-9, 9) for _ in range(count)]
    if dtype in table.FLOATS:
        special = table.SPECIAL_FLOATS + table.EXTREME_FLOATS
        plain = [round(rng.gauss(0, 3), rng.choice((0, 3, 3, 3))) for _ in range(count)]
    # One NaN would hide every other value in a sum, so many inputs have none.
    rate = rng.choice((0, 0, 0.1, 0.5))
    return tuple(rng.choice(special) if rng.random() < rate else x for x in plain)


class Drawing:
    """A program in the making. Its inputs mostly share a shape and a dtype, so they combine."""

    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        self.dtype = rng.choice(table.DTYPES)
        rank = rng.choice((0, 1, 2, 2, 3))
        self.shape = tuple(rng.choice(table.SIZES[1:]) for _ in range(rank))
        self.program = Program(backward=self.dtype in table.FLOATS and rng.random() < 0.3)
        self.layouts: dict[str, Layout] = {}

    def finish(self) -> Program:
        length = self.rng.randint(2, 6)
        while len(self.program.steps) < length:
            self.try_step()
        hidden = frozenset(step.name for step in self.program.steps if self.rng.random() < 0.7)
        return dataclasses.replace(self.program, hidden=hidden)

    def try_step(self) -> None:
        [family] = self.rng.choices(list(table.FAMILIES), list(table.FAMILIES.values()))
        template, before = self.rng.choice(family), self.program
        # A row gets several tries, or those that ask much of their operands would be rare.
        for _ in range(3):
            arguments = {hole: self.fill(hole) for hole in table.holes(template)}
            step = Step(f"v{len(before.steps)}", template, arguments)
            self.program = dataclasses.replace(self.program, steps=(*before.steps, step))
            if isinstance(outcome := rehearse(self.program), dict):
                names = self.program.names()
                self.layouts = {name: outcome[name][0] for name in names}
                if max(len(outcome[name][1]) for name in names) <= 4096:
                    return
                self.layouts = {name: self.layouts[name] for name in before.names()}
            self.program = before

    def fill(self, hole: str) -> str:
        if hole in table.KEYWORDS:
            return self.rng.choice(table.KEYWORDS[hole])
        chance = self.rng.random()
        if hole in NUMBER_HOLES or chance < (0.5 * (hole in SCALAR_HOLES) + 0.3 * (hole in "xy")):
            return draw_number(self.rng)
        if hole in OPERAND_HOLES and chance > 0.94:
            return f"torch.tensor({draw_number(self.rng)})"
        fitting = [name for name, layout in self.layouts.items() if fits(hole, layout)]
        if fitting and self.rng.random() < 0.8:
            # Using the latest result makes chains, which are what a compiler rewrites.
            return fitting[-1] if self.rng.random() < 0.5 else self.rng.choice(fitting)
        return self.new_input(hole)

    def new_input(self, hole: str) -> str:
        rng, shape = self.rng, self.shape
        dtype = self.dtype if rng.random() < 0.85 else rng.choice(table.DTYPES)
        if hole == "m":
            dtype = "bool"
        elif hole in "fgh" and dtype not in table.FLOATS:
            dtype = "float32"
        if hole in SCALAR_HOLES:
            shape = ()
        elif rng.random() < 0.2:
            shape = rng.choice([(), shape[1:], (*shape[:-1], 1), shape[::-1]])
        values = draw_values(rng, dtype)
        if hole == "i":
            dtype, shape = "int64", (rng.randint(1, 4),)
            values = tuple(rng.choice((0, 0, 1, 1, 2, -1)) for _ in range(4))
        layout = rng.choice(LAYOUTS) if rng.random() < 0.25 else LAYOUTS[0]
        new = Input(f"t{len(self.program.inputs)}", values, shape, dtype, layout)
        self.program = dataclasses.replace(self.program, inputs=(*self.program.inputs, new))
        return new.name


def fits(hole: str, layout: Layout) -> bool:
    dtype, shape, _, _ = layout
    if hole in "fgh":
        return dtype.is_floating_point
    if hole == "m":
        return str(dtype) == "torch.bool"
    if hole == "i":
        return str(dtype) == "torch.int64" and len(shape) == 1
    return hole not in SCALAR_HOLES or not shape


def cut_at_error(program: Program) -> Program:
    """End a program at the step where the CPU raises.

    The device finds a fault in the data only later, and only if something uses the result. If the
    program went on, it could meet another error first.
    """
    for length in range(1, len(program.steps)):
        start = dataclasses.replace(program, steps=program.steps[:length], backward=False)
        if isinstance(rehearse(start), Raised):
            program = start
            break
    # Dynamo raises errors of its own types.
    return dataclasses.replace(program, compile_options="")
