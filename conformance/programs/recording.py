"""Runs workloads on `tpu`, and writes each of their programs to a file.

A recording must depend on the build alone. Where a program is cut depends on the ops that came
before it, so the workloads run one after another in a single process, always in the same order.
"""

import contextlib
import gc
import random
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from conformance.programs.comparison import SUFFIX
from torchtpu import tpu

# A workload returns its results, since the work behind a tensor that nobody holds is dropped.
Workload = Callable[[], object]


def capture(workload: Workload, *, is_dry: bool) -> list[tpu.Program]:
    torch.manual_seed(0)
    random.seed(0)
    # Dynamo would take the sizes of one workload's calls as a reason to make another's dynamic.
    torch.compiler.reset()
    tpu.reset_stats()
    # Automatic padding would let the sizes of one workload change the programs of the next.
    with (
        tpu.dry_run() if is_dry else contextlib.nullcontext(),
        tpu.padding(tpu.Padding.OFF),
        tpu.capture_programs() as programs,
    ):
        results = workload()
    del results
    gc.collect()
    return programs


def programs_of(workload: Workload) -> list[tpu.Program]:
    """Return a workload's programs, and compile them only if its course may depend on values.

    A dry run gives zeros for whatever is read. So a workload that reads, as nonzero does to learn
    its size, is run again for real. So is one that raises, which those zeros may have caused.
    """
    with contextlib.suppress(Exception):
        programs = capture(workload, is_dry=True)
        stats = tpu.stats()
        if not stats["host_reads"] and not stats["fallbacks"]:
            return programs
    return capture(workload, is_dry=False)


def save(programs: list[tpu.Program], folder: Path) -> None:
    folder.mkdir(parents=True)
    for index, program in enumerate(programs):
        text = f"// launches: {program.launches}\n{program.stablehlo}"
        (folder / f"{index:03}{SUFFIX}").write_text(text)


def record_all(workloads: Mapping[str, Workload], folder: Path) -> None:
    """Write the programs of each workload to the folder with its name, in the order of launch."""
    # A tensor in a reference cycle is an output of its program until Python collects it, so
    # collections must come at fixed points. Freezing what exists already keeps each one short.
    gc.disable()
    gc.freeze()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for name, workload in workloads.items():
                save(programs_of(workload), folder / name)
    finally:
        gc.unfreeze()
        gc.enable()
