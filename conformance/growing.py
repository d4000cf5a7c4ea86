"""Calls each op at sizes that change within one bucket, and finds those that keep compiling.

The exit status is 1 if one does that growing.json does not list. That file gives each a cause.
"""

import argparse
import itertools
import json
import os
import re
import sys
import textwrap
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.testing._internal.opinfo.core import OpInfo, SampleInput

from conformance.forms import functional, observe
from conformance.samples import tensors_in
from conformance.suites import SUITES
from conformance.workers import run_all
from torchtpu import tpu

KNOWN = Path(__file__).with_suffix(".json")
# All lie between 32 and 64. The early ones are odd and even, since a program may differ by that.
EARLY_SIZES, LATE_SIZES = (35, 38, 41, 44, 46, 47), (50, 53)
MOST_ELEMENTS = 1 << 18
PLACES = {"first": 0, "last": -1}
# An entry, and the name of the input's dimension that grows.
Job = tuple[OpInfo, str]


def grown(sample: SampleInput, old: int, new: int) -> SampleInput:
    """Repeat the elements along every dimension of one size. A square matrix stays regular."""

    def grow(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        for dim in [d for d, size in enumerate(value.shape) if size == old]:
            value = value.index_select(dim, torch.arange(new) % old)
        if value.is_floating_point() and value.shape[-2:] == (new, new):
            value = value + new * value.abs().max() * torch.eye(new)
        return value

    return sample.transform(grow)


def size_to_grow(op: OpInfo, sample: SampleInput, place: int) -> int | None:
    """Return the size of one of the input's dimensions, if the CPU accepts the sample at others."""
    tensors = list(tensors_in(sample))
    if not tensors or any(t.layout != torch.strided for t in tensors) or not tensors[0].dim():
        return None
    old = tensors[0].size(place)
    largest = max(t.numel() * (64 / max(old, 1)) ** t.shape.count(old) for t in tensors)
    if old < 2 or not tensors[0].numel() or largest > MOST_ELEMENTS:
        return None
    try:
        for size in EARLY_SIZES + LATE_SIZES:
            observe(functional, op, grown(sample, old, size), "cpu")
    except Exception:
        return None
    return old


def compiles_each_size(op: OpInfo, sample: SampleInput, old: int) -> bool:
    """One late compile is no fault, since a size that follows from ours may enter a new bucket."""
    tpu.reset_history()
    optimizer, compiles = torch.optim.SGD([torch.zeros(1, device="tpu", requires_grad=True)]), []
    for size in EARLY_SIZES + LATE_SIZES:
        tpu.reset_stats()
        results = observe(functional, op, grown(sample, old, size), "tpu")
        tpu.synchronize()
        del results
        # This ends a step, however the op has begun it.
        optimizer.step()
        compiles.append(tpu.stats()["compiles"])
    return all(compiles[len(EARLY_SIZES) :])


def keeps_compiling(job: Job) -> bool | None:
    """Try the first sample that can grow, and the plainest. None says that none can."""
    op, place = job
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    samples, chosen = list(itertools.islice(op.sample_inputs("cpu", torch.float32), 24)), {}
    for order in (samples, sorted(samples, key=lambda each: len(each.args) + len(each.kwargs))):
        for sample in order:
            if old := size_to_grow(op, sample, PLACES[place]):
                chosen[id(sample)] = sample, old
                break
    return any(compiles_each_size(op, *each) for each in chosen.values()) if chosen else None


def section() -> list[str]:
    introduction = (
        "Each float32 entry is also called with the first or the last dimension of its input "
        "growing within one [bucket](shapes.md#buckets). These compile for each size."
    )
    rows = [
        f"| {cause} | {', '.join(f'`{name}`' for name in names)} |"
        for cause, names in json.loads(KNOWN.read_text()).items()
    ]
    table = "\n".join(
        ["| Cause | Entries, with the dimension that grows |", "| --- | --- |", *rows]
    )
    return ["## Ops that keep compiling", textwrap.fill(introduction, 100), table]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m conformance.growing", description=__doc__)
    parser.add_argument("-k", default=".*", help="a regular expression for whole entry names")
    parser.add_argument("-j", "--workers", type=int, default=os.cpu_count())
    options = parser.parse_args()
    os.environ.update(TORCH_TPU_FALLBACK="warn", TORCH_TPU_CACHE_DIR="off")
    torch.set_num_threads(1)
    known = {name for names in json.loads(KNOWN.read_text()).values() for name in names}
    jobs = [
        (op, place)
        for op in SUITES["ops"].entries
        for place in PLACES
        if re.fullmatch(options.k, op.full_name) and torch.float32 in op.supported_dtypes("cpu")
    ]
    tried = faults = 0
    for (op, place), _, outcome in run_all(keeps_compiling, jobs, options.workers, 120):
        name, tried = f"{op.full_name} ({place})", tried + (outcome is not None)
        if isinstance(outcome, str) or (outcome and name not in known):
            faults += 1
            print(f"{name}: {outcome}", flush=True)
    print(f"{tried} dimensions grew, and {faults} kept compiling for no known cause.")
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
