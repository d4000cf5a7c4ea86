"""Finds the differences between two folders of recorded programs."""

import difflib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

SUFFIX = ".mlir"
# A diff shows this many lines of each program. One new instruction renumbers all that follow it,
# so the first lines that differ are the ones that tell what happened.
SHOWN_LINES = 6
# A line that holds a large constant is cut to this length.
SHOWN_COLUMNS = 200


@dataclass(frozen=True)
class Difference:
    program: Path
    summary: str
    diff: str = ""


def programs_in(folder: Path) -> set[Path]:
    return {path.relative_to(folder) for path in folder.rglob(f"*{SUFFIX}")}


def differences(before: Path, after: Path) -> Iterator[Difference]:
    old, new = programs_in(before), programs_in(after)
    for program in sorted(old | new):
        if program not in old or program not in new:
            yield Difference(program, f"absent from {after if program in old else before}")
        elif (before / program).read_bytes() != (after / program).read_bytes():
            yield first_change(program, before / program, after / program)


def first_change(program: Path, before: Path, after: Path) -> Difference:
    old, new = before.read_text().split("\n"), after.read_text().split("\n")
    pairs = enumerate(itertools.zip_longest(old, new))
    start = next((index for index, (left, right) in pairs if left != right), 0)
    shown = slice(start, start + SHOWN_LINES)
    changes = [line for line in difflib.ndiff(old[shown], new[shown]) if not line.startswith("?")]
    lines = [f"--- {before}:{start + 1}", f"+++ {after}:{start + 1}"]
    lines += [line[:SHOWN_COLUMNS] for line in changes]
    summary = f"differs from line {start + 1} ({len(old)} lines before, {len(new)} after)"
    return Difference(program, summary, "\n".join(lines))
