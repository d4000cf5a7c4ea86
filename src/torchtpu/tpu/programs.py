"""What the runtime compiles and launches."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torchtpu._runtime import command


def stats() -> dict[str, Any]:
    """Return the counters since the start of the process, or since `reset_stats`."""
    return dict(command("stats"))


def reset_stats() -> None:
    command("reset_stats")


@dataclass(frozen=True)
class ProgramMemory:
    """The TPU compiler's account of one program's HBM. Aliased bytes are updated in place."""

    code_bytes: int
    argument_bytes: int
    output_bytes: int
    aliased_bytes: int
    temporary_bytes: int


@dataclass(frozen=True)
class Program:
    stablehlo: str = field(repr=False)
    rules: list[str]
    """The names of the Go rules that it was built from."""

    def compile_for(self, topology: str) -> ProgramMemory:
        """Compile with libtpu for a topology such as "v6e:1x1". This needs no TPU."""
        return ProgramMemory(**command("compile_for", topology=topology, module=self.stablehlo))


@contextlib.contextmanager
def capture_programs() -> Iterator[list[Program]]:
    """Collect the distinct programs that a block's ops make. The list is filled when it ends."""
    programs: list[Program] = []
    command("begin_capture")
    try:
        yield programs
    finally:
        programs.extend(Program(**program) for program in command("end_capture"))
