"""Why a script compiles, reads and falls back."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from torchtpu import _sites
from torchtpu._messages import Event, Explanation
from torchtpu._runtime import command
from torchtpu.tpu.devices import device_count, synchronize


@dataclass(frozen=True)
class ReportEntry:
    """All the events of one kind that have the same line and cause."""

    kind: str
    """One of "compile", "read", "fallback" and "change"."""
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
    is_steady: bool | None = None
    """Whether the later half of the steps repeated earlier programs. None if they were too few."""
    changes: list[ReportEntry] = field(default_factory=list)
    """Where those steps first did something new."""

    def __str__(self) -> str:
        lines = [*map(str, self.entries)] or ["No compiles, host reads or fallbacks."]
        if self.is_steady is not None:
            lines.append("The loop is steady." if self.is_steady else "The loop is not steady:")
        return "\n".join([*lines, *map(str, self.changes)])


def _entry_of(event: Event) -> ReportEntry:
    file, line = _sites.lines[event["site"]]
    return ReportEntry(event["kind"], file, line, event["cause"], event["count"], event["seconds"])


@contextlib.contextmanager
def explain() -> Iterator[Report]:
    """Collect a block's compiles, reads and fallbacks, and say whether its loop is steady.

    The report is filled when the block ends.
    """
    report = Report()
    number = command("begin_report")
    try:
        with _sites.watching():
            yield report
        for device in range(device_count()):
            synchronize(device)
    finally:
        explanation: Explanation = command("end_report", id=number)
        report.entries.extend(map(_entry_of, explanation["events"]))
        report.is_steady = explanation["verdict"]["is_steady"]
        report.changes.extend(map(_entry_of, explanation["verdict"]["changes"]))
