"""Run every op of OpInfo at huge, tiny and special values, on `tpu` against `cpu`.

A result is scored by its error from float64, against the error of `cpu`. The exit status is 1 if
an entry has more faults than known.json lists for it. Those that it lists are printed too.
"""

import argparse
import json
import os
import re
import sys
import warnings
from collections import Counter
from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import op_db

from conformance.edges import pointwise, structured
from conformance.samples import spread
from conformance.workers import run_all
from torchtpu import tpu

ENTRIES = {
    op.full_name: op for op in op_db if op.supported_dtypes("cpu") and "jiterator" not in op.name
}
# For each cause, this lists the entries that are still wrong, with the number of their faults.
KNOWN = {
    entry: (count, cause)
    for cause, counts in json.loads(Path(__file__).with_name("known.json").read_text()).items()
    for entry, count in counts.items()
}
DTYPES = ["float32", "float64", "bfloat16", "float16", "complex64", "complex128"]


def check(name: str, dtype: torch.dtype) -> list[str] | None:
    """Return an entry's faults, or None if it has nothing to try in this dtype."""
    tpu.reset_history()
    with warnings.catch_warnings(action="ignore"):
        if name in pointwise.FORMULAS:
            return pointwise.check(pointwise.FORMULAS[name], dtype)
        op = ENTRIES[name]
        if dtype not in op.supported_dtypes("cpu"):
            return None
        if formula := pointwise.formula_of(op, dtype):
            return pointwise.check(formula, dtype)
        return structured.check(op, dtype) if dtype == torch.float32 else None


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m conformance.edges.values", description=__doc__)
    add = parser.add_argument
    add("-k", "--entries", default=".*", help="a regular expression for whole entry names")
    add("-d", "--dtypes", type=lambda text: text.split(","), default=DTYPES, help="with commas")
    add("-j", "--workers", type=int, default=os.cpu_count())
    add("--only", choices=["elementwise", "others"], help="run one of the two kinds of op")
    add("--show", type=int, default=3, help="this many faults of each entry")
    add("--timeout", type=int, default=300, help="seconds for one entry")
    return parser.parse_args()


def kind_of(name: str) -> str:
    is_elementwise = name in pointwise.FORMULAS or pointwise.formula_of(
        ENTRIES[name], torch.float32
    )
    return "elementwise" if is_elementwise else "others"


def report(entry: str, faults: list[str] | str, shown: int) -> str:
    """Print an entry's faults, or what kept it from running, and return its outcome."""
    if isinstance(faults, str):
        print(f"FAILED {entry}: {faults}", flush=True)
        return "failed"
    if not faults:
        return "right"
    count, cause = KNOWN.get(entry, (0, ""))
    is_known = len(faults) <= count
    heading = (
        f"known {entry}: {len(faults)}. {cause}" if is_known else f"FAILED {entry}: {len(faults)}"
    )
    print(heading, faults[0], *spread(faults[1:], max(shown - 1, 0)), sep="\n    ", flush=True)
    return "known" if is_known else "failed"


def main() -> int:
    options = parse_arguments()
    os.environ.update(TORCH_TPU_FALLBACK="warn", TORCH_TPU_CACHE_DIR="off")
    # Flushing denormals is a setting of one thread.
    torch.set_num_threads(1)
    names = [
        name
        for name in ENTRIES | pointwise.FORMULAS
        if re.fullmatch(options.entries, name) and options.only in (None, kind_of(name))
    ]
    if not names:
        sys.exit(f"No entry matches {options.entries!r}.")

    def run(job: tuple[str, str]) -> list[str] | str | None:
        try:
            return check(job[0], getattr(torch, job[1]))
        except Exception as error:
            return f"{type(error).__name__}: {str(error)[:300]}"

    jobs = [(name, dtype) for dtype in options.dtypes for name in names]
    tally: Counter[str] = Counter()
    for job, _, faults in run_all(run, jobs, options.workers, options.timeout):
        if faults is not None:
            tally[report(" ".join(job), faults, options.show)] += 1
    counts = ", ".join(f"{tally[outcome]} {outcome}" for outcome in ("right", "known", "failed"))
    print(f"{tally.total()} pairs of an op and a dtype: {counts}")
    return int(tally["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
