"""Record the programs of a fixed set of workloads, or compare two recordings.

To check a refactor, record with the build from before it and with the build from after it:

    PYTHONPATH=../before/src python -m conformance.programs record build/before
    python -m conformance.programs record build/after
    python -m conformance.programs compare build/before build/after

Besides the conformance sample, there are workloads whose names begin with examples/, eager/,
compiled/, captured/ and collectives/.

The exit status of compare is 1 if any program differs, or is absent from either recording.
"""

import argparse
import os
import re
import sys
from pathlib import Path

from conformance.programs.comparison import differences, programs_in

# One change to a common rule alters hundreds of programs, so only the first few diffs are printed.
MAX_DIFFS = 5


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m conformance.programs",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("record", help="write each program to a file").add_argument
    add("folder", type=Path, help="a folder that is new or empty")
    add(
        *("-k", "--workloads"),
        type=re.compile,
        default="",
        help="a regular expression to find in names such as ops/add/float32 or examples/qwen; "
        "compare only recordings that were made with the same one",
    )
    add = commands.add_parser("compare", help="print how two recordings differ").add_argument
    add("before", type=Path)
    add("after", type=Path)
    return parser.parse_args(arguments)


def record(folder: Path, pattern: re.Pattern[str]) -> int:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        sys.exit(f"{folder} is not an empty folder. Old programs would be taken for new ones.")
    # Loading PyTorch and its databases takes seconds, which a comparison need not spend.
    from conformance.__main__ import UNOPTIMISED
    from conformance.programs.recording import record_all
    from conformance.programs.workloads import workloads

    os.environ.update(TORCH_TPU_FALLBACK="warn", TORCH_TPU_CACHE_DIR="off")
    os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + UNOPTIMISED
    if not (chosen := {name: run for name, run in workloads().items() if pattern.search(name)}):
        sys.exit(f"No workload matches {pattern.pattern!r}.")
    record_all(chosen, folder)
    print(f"Recorded {len(programs_in(folder))} programs of {len(chosen)} workloads in {folder}.")
    return 0


def compare(before: Path, after: Path) -> int:
    for folder in before, after:
        if not programs_in(folder):
            sys.exit(f"{folder} holds no recorded programs.")
    found = list(differences(before, after))
    for difference in found:
        print(f"{difference.program}: {difference.summary}")
    for diff in [difference.diff for difference in found if difference.diff][:MAX_DIFFS]:
        print(f"\n{diff}")
    total = len(programs_in(before) | programs_in(after))
    print(f"{len(found)} of {total} programs differ.")
    return int(bool(found))


def main(arguments: list[str] | None = None) -> int:
    options = parse_arguments(arguments)
    if options.command == "record":
        return record(options.folder, options.workloads)
    return compare(options.before, options.after)


if __name__ == "__main__":
    sys.exit(main())
