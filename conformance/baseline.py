"""Remembers the entries that fall short today, so that any other that does fails a run.

The targets alone would let a few entries stop passing unseen.
"""

import json
from pathlib import Path

from conformance.results import Result

BASELINE = Path(__file__).with_name("baseline.json")


def name_of(result: Result) -> str:
    return f"{result.entry} {result.dtype}"


def shortfalls(result: Result) -> list[str]:
    failures = [result.outcome] * (result.outcome != "pass")
    return failures + ["fallback"] * bool(result.fallbacks) + result.findings


def drops(results: list[Result], path: Path = BASELINE) -> list[str]:
    """Describe each way in which an entry does worse than the baseline says."""
    known = json.loads(path.read_text())
    return [
        f"{name_of(result)}: {shortfall}"
        for result in results
        for shortfall in shortfalls(result)
        if shortfall not in known.get(name_of(result), [])
    ]


def accept(results: list[Result], path: Path = BASELINE) -> None:
    """Make these results the baseline for their entries, and leave the others as they are."""
    known = json.loads(path.read_text()) | {name_of(r): shortfalls(r) for r in results}
    lines = [
        f"  {json.dumps(name)}: {json.dumps(known[name])}" for name in sorted(known) if known[name]
    ]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
