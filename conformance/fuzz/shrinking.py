"""Shrinks a failure to the least that still fails in a fresh process.

A failure may depend on what the caches remember, so what shrinks is a sequence of programs. The
failing one may hit an earlier one's entry only while they stay alike, so each edit is made to all
of them at once.
"""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from conformance.fuzz.drawing import is_on_device
from conformance.fuzz.oracle import SAMPLE_COUNTS
from conformance.fuzz.program import LAYOUTS, Program
from conformance.fuzz.trial import Failure, replay

Edit = Callable[[Program], Program]

# Few samples judge each attempt, and all of them only the last.
QUICK_COUNTS = SAMPLE_COUNTS[:3]


class _Shrinker:
    def __init__(self, failure: Failure, seconds: float) -> None:
        self.best = failure
        self.accepted: list[Failure] = []
        self.deadline = time.monotonic() + seconds
        self.tried: set[tuple[str, ...]] = set()

    def accepts(self, programs: list[Program]) -> bool:
        """Make the programs the best so far, if they fail in the same way."""
        texts = tuple(program.text("") for program in programs)
        if texts in self.tried or time.monotonic() > self.deadline:
            return False
        self.tried.add(texts)
        failure = replay(programs, QUICK_COUNTS) if all(map(is_on_device, programs)) else None
        if failure and failure.mismatch.kind == self.best.mismatch.kind:
            self.best = failure
            self.accepted.append(failure)
            return True
        return False

    def drop_programs(self) -> None:
        """Drop runs of programs, from long runs to short ones."""
        # After a crash we do not know which program failed, so the last may go too.
        kept = int(self.best.mismatch.kind != "crash")
        length = len(self.best.programs) - 1
        while length:
            start = 0
            while start < len(programs := self.best.programs) - kept:
                rest = programs[:start] + programs[min(start + length, len(programs) - kept) :]
                if not (rest and self.accepts(rest)):
                    start += length
            length = (length + 1) // 2 if length > 1 else 0

    def simplify(self) -> None:
        while True:
            before = self.best
            for edit in _edits(before.programs):
                self.accepts([_pruned(edit(program)) for program in self.best.programs])
            if self.best is before:
                return


def shrink(failure: Failure, earlier: list[Program], seconds: float) -> Failure | None:
    """Return the smallest failure found in the time, or None if a fresh process does not fail."""
    shrinker, own = _Shrinker(failure, seconds), failure.programs
    if not own or not any(map(shrinker.accepts, [own[-1:], own, earlier + own])):
        return None
    shrinker.drop_programs()
    shrinker.simplify()
    confirmed = (replay(each.programs, SAMPLE_COUNTS) for each in reversed(shrinker.accepted))
    return next(filter(None, confirmed), None)


def _edits(programs: list[Program]) -> Iterator[Edit]:
    last = programs[-1]
    yield lambda p: replace(p, compile_options="")
    yield lambda p: replace(p, backward=False)
    for mode in dict.fromkeys(mode for program in programs for mode in program.modes):
        yield partial(_without_mode, mode)
    for step in last.steps:
        yield partial(_up_to_step, step.name)
    for step in reversed(last.steps):
        yield partial(_without_step, step.name)
    for step in last.steps:
        for hole, text in step.arguments.items():
            if text in last.names():
                yield partial(_bypassed, step.name, hole)
    yield lambda p: replace(p, steps=tuple(replace(step, mode="") for step in p.steps))
    for x in last.inputs:
        yield partial(_with_plain_input, x.name)
    for size in sorted({size for x in last.inputs for size in x.shape if size > 1}, reverse=True):
        for smaller in range(1, min(size, 4)):
            yield partial(_resized, size, smaller)
    for x in last.inputs:
        for half in (0, 1):
            yield partial(_with_half_the_values, x.name, half)


def _pruned(program: Program) -> Program:
    """Drop the inputs and the values that nothing uses."""
    used = program.used()
    inputs = [
        replace(x, values=x.values[: max(math.prod(x.shape), 1)]) if x.layout == LAYOUTS[0] else x
        for x in program.inputs
        if x.name in used
    ]
    return replace(program, inputs=tuple(inputs))


def _without_mode(mode: str, program: Program) -> Program:
    return replace(program, modes=tuple(other for other in program.modes if other != mode))


def _up_to_step(name: str, program: Program) -> Program:
    names = [step.name for step in program.steps]
    return (
        replace(program, steps=program.steps[: names.index(name) + 1]) if name in names else program
    )


def _without_step(name: str, program: Program) -> Program:
    """Drop a step, and all that depend on it."""
    dropped = {name}
    for step in program.steps:
        if dropped & set(step.arguments.values()):
            dropped.add(step.name)
    return replace(program, steps=tuple(s for s in program.steps if s.name not in dropped))


def _bypassed(name: str, hole: str, program: Program) -> Program:
    """Drop a step, and give its users one of its operands."""
    operand = next((s.arguments.get(hole) for s in program.steps if s.name == name), None)
    if operand not in program.names():
        return program
    steps = [
        step.with_arguments({h: operand for h, text in step.arguments.items() if text == name})
        for step in program.steps
        if step.name != name
    ]
    return replace(program, steps=tuple(steps))


def _with_plain_input(name: str, program: Program) -> Program:
    inputs = [
        replace(x, layout=LAYOUTS[0], alias_of="") if x.name == name else x for x in program.inputs
    ]
    return replace(program, inputs=tuple(inputs))


def _resized(size: int, smaller: int, program: Program) -> Program:
    inputs = [
        replace(x, shape=tuple(min(s, smaller) if s == size else s for s in x.shape))
        for x in program.inputs
    ]
    return replace(program, inputs=tuple(inputs))


def _with_half_the_values(name: str, half: int, program: Program) -> Program:
    for x in program.inputs:
        if x.name == name and (middle := len(x.values) // 2):
            values = x.values[middle:] if half else x.values[:middle]
            return program.with_input(replace(x, values=values))
    return program
