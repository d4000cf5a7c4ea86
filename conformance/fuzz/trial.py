"""Checks sequences of programs, in forked processes. The parent never uses the device."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from conformance.fuzz.copies import MOST_PROGRAMS, programs_of
from conformance.fuzz.oracle import Mismatch, check
from conformance.fuzz.program import Program
from conformance.fuzz.running import load
from conformance.workers import run_all
from torchtpu import tpu

TIMEOUT = 120
# A failure may need all that its process ran before it, so a process runs only about this many.
SEEDS_PER_PROCESS = 100

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Failure:
    programs: list[Program]
    """What ran, in order. The last one failed."""
    mismatch: Mismatch


@dataclasses.dataclass(frozen=True)
class Verdict:
    seed: int
    count: int
    """The number of programs that were checked."""
    failure: Failure | None
    earlier: list[Program]
    """After a failure, what the same process had run for other seeds."""


def first_failure(programs: list[Program]) -> Failure | None:
    # Every seed's programs are new, and would otherwise soon run op by op.
    tpu.reset_history()
    for index, program in enumerate(programs):
        if mismatch := check(program):
            return Failure(programs[: index + 1], mismatch)
    return None


def _in_fresh_process(function: Callable[[], T]) -> T | str:
    result: T | str
    [(_, _, result)] = run_all(lambda _: function(), [None], 1, TIMEOUT)
    return result


def replay(programs: list[Program], counts: tuple[int, ...]) -> Failure | None:
    """Check the last program in a process whose caches hold only what the others leave there."""

    def run() -> Mismatch | None:
        for index, program in enumerate(programs[:-1]):
            if len(programs) - index >= MOST_PROGRAMS:
                tpu.reset_history()
            load(program)("tpu")
        return check(programs[-1], counts)

    result = _in_fresh_process(run)
    mismatch = Mismatch("crash", result) if isinstance(result, str) else result
    return Failure(programs, mismatch) if mismatch else None


def sweep(seeds: Sequence[int], workers: int) -> Iterator[Verdict]:
    # Each worker has its own copy of this.
    history: list[Program] = []

    def run(seed: int) -> Verdict:
        programs = programs_of(seed)
        failure = first_failure(programs)
        ran = failure.programs if failure else programs
        verdict = Verdict(seed, len(ran), failure, list(history) if failure else [])
        history.extend(ran)
        return verdict

    batch = SEEDS_PER_PROCESS * workers
    for start in range(0, len(seeds), batch):
        for seed, _, result in run_all(run, seeds[start : start + batch], workers, TIMEOUT):
            yield _lost(seed, result) if isinstance(result, str) else result


def _lost(seed: int, reason: str) -> Verdict:
    """Make the verdict on a seed whose worker crashed or hung."""
    programs = _in_fresh_process(lambda: programs_of(seed))
    if isinstance(programs, str):
        programs, reason = [], f"{programs} while the programs were drawn"
    return Verdict(seed, len(programs), Failure(programs, Mismatch("crash", reason)), [])
