"""What the runtime compiles and launches."""

import contextlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from torchtpu._blocks import choosing
from torchtpu._runtime import command


def _after_builds(name: str) -> Any:
    while not command("await_builds"):
        pass
    return command(name)


def stats() -> dict[str, Any]:
    """Return the counters since the start of the process, or since `reset_stats`."""
    return dict(_after_builds("stats"))


def reset_stats() -> None:
    _after_builds("reset_stats")


@dataclass(frozen=True)
class ProgramCost:
    """An estimator's account of one launch. Aliased bytes are updated in place."""

    code_bytes: int
    argument_bytes: int
    output_bytes: int
    aliased_bytes: int
    temporary_bytes: int
    cycles: int
    estimator: str = "libtpu"
    """It is "libtpu" where that is installed, and else "model"."""


@dataclass(frozen=True)
class Program:
    stablehlo: str = field(repr=False)
    rules: list[str]
    """The names of the Go rules that it was built from."""
    padded_rules: list[str] = field(default_factory=list)
    launches: int = 1
    other_bytes: int = 0
    """The most device memory that tensors other than its inputs held while it ran."""
    devices: list[int] | None = None
    """For a program with collectives, the devices of their group."""
    options: dict[str, str] | None = None
    tuples_arguments: bool = False
    """Whether it is compiled to take its arguments in one tuple, as very many must be."""

    def stablehlo_for(self, tpu: str) -> str:
        """Return the text for a generation, a slice or a topology. This needs no libtpu."""
        return str(command("stablehlo_for", program=asdict(self), tpu=tpu))

    def check_for(self, tpu: str) -> list[str]:
        """List what such a TPU would refuse or run badly, each with its op. It needs no libtpu."""
        return list(command("check_for", program=asdict(self), tpu=tpu))

    def compile_for(self, topology: str) -> ProgramCost:
        """Return the cost on a topology such as "v6e:1x1". This needs no TPU, and no libtpu."""
        return ProgramCost(**command("compile_for", topology=topology, programs=[asdict(self)]))


@contextlib.contextmanager
def capture_programs() -> Iterator[list[Program]]:
    """Collect the distinct programs that a block's ops make. The list is filled when it ends."""
    programs: list[Program] = []
    collector = command("begin_collecting")
    try:
        yield programs
    finally:
        collected = command("end_collecting", id=collector, platform="tpu")
        programs.extend(Program(**program) for program in collected)


@dataclass(frozen=True)
class Estimate:
    launched_cycles: int
    peak_hbm_bytes: int
    peak_hbm_range: list[int] = field(default_factory=list)
    """The lower and upper estimates. They are equal if libtpu made them."""
    estimator: str = "libtpu"


def estimate(programs: list[Program], topology: str) -> Estimate:
    """Return what the launches of captured programs would cost on one device."""
    return Estimate(**command("estimate", topology=topology, programs=list(map(asdict, programs))))


@contextlib.contextmanager
def dry_run() -> Iterator[None]:
    """Record a block's programs, but neither compile nor run them.

    What it computes or updates has no values: a read gives zeros in the block, and raises after.
    """
    with choosing({"dry": True}):
        yield
