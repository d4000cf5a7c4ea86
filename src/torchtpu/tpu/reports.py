"""Why a script compiles, reads and falls back."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from torchtpu import _sites
from torchtpu._messages import Event
from torchtpu._runtime import command
from torchtpu.tpu.devices import device_count, synchronize


@dataclass(frozen=True)
class ReportEntry:
    """All the events of one kind that have the same line and cause."""

    kind: str
    """One of "compile", "read" and "fallback"."""
    file: str
    line: int
    cause: str
    count: int
    seconds: float

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.file else "(no line of a script)"
        return f"{self.seconds:8.3f} s {self.count:5} x {self.kind:8} {place}: {self.cause}"


@dataclass
class Report:
    entries: list[ReportEntry] = field(default_factory=list)
    """Costliest first. A read's time includes its wait for compiles and launches."""

    def __str__(self) -> str:
        return "\n".join(map(str, self.entries)) or "No compiles, host reads or fallbacks."


def _entry_of(event: Event) -> ReportEntry:
    file, line = _sites.lines[event["site"]]
    return ReportEntry(event["kind"], file, line, event["cause"], event["count"], event["seconds"])


@contextlib.contextmanager
def explain() -> Iterator[Report]:
    """Collect a block's compiles, host reads and fallbacks. The report is filled when it ends."""
    report = Report()
    number = command("begin_report")
    try:
        with _sites.watching():
            yield report
        for device in range(device_count()):
            synchronize(device)
    finally:
        report.entries.extend(map(_entry_of, command("end_report", id=number)))
