"""What is recorded: the conformance sample, a few steps of each example, and our own loops."""

import functools
import importlib
import re
import sys
from pathlib import Path

from torch.testing._internal.opinfo.core import OpInfo

from conformance.__main__ import select
from conformance.check import cases_of, dtype_of, on_cpu, samples_of
from conformance.forms import observe
from conformance.programs import captured, collectives, compiled, eager
from conformance.programs.models import STEPS
from conformance.programs.recording import Workload
from conformance.results import PADDED
from conformance.samples import spread, tensors_in
from conformance.selections import SELECTIONS
from conformance.suites import SUITES
from torchtpu import tpu

EXAMPLES_FOLDER = Path(__file__).parents[2] / "examples"
# Llama's default preset downloads a checkpoint. The others are small already.
EXAMPLES = {
    "llama": ["--preset=tiny"],
    "qwen": [],
    "resnet": [],
    "dlrm": [],
    "mingpt": [],
    "unet": [],
}
LOOPS = {
    "eager": eager.WORKLOADS,
    "compiled": compiled.WORKLOADS,
    "captured": captured.WORKLOADS,
    "collectives": collectives.WORKLOADS,
}


def run_entry(op: OpInfo, dtype_name: str, max_samples: int) -> object:
    """Run the cases that the conformance check would, without reading their results."""
    dtype, results = dtype_of(dtype_name), []
    samples = spread(samples_of(op, dtype), max_samples)
    padding = tpu.Padding.FORCE if dtype_name.endswith(PADDED) else tpu.Padding.OFF
    with tpu.padding(padding), tpu.precision(tpu.Precision.HIGHEST):
        for name, forms, sample in cases_of(op, dtype, samples):
            if accepted := on_cpu(op, (name, forms, sample), []):
                seen = observe(accepted[0], op, sample, "tpu")
                # A view has no program until it is read, and a copy reads it on the device.
                results += [tensor.detach().clone() for tensor in tensors_in(seen)]
    return results


def run_example(name: str) -> object:
    example, training = importlib.import_module(name), importlib.import_module("training")
    options = example.parse([f"--steps={STEPS}", *EXAMPLES[name]])
    run = training.Training(example.prepare(options), options)
    return run, list(run.steps())


def workloads() -> dict[str, Workload]:
    """Return each workload by its name, such as ops/add/float32 or examples/qwen."""
    found: dict[str, Workload] = {}
    for selection in SELECTIONS.values():
        pattern = "|".join(map(re.escape, selection.entries))
        for suite, op, dtype in select(list(SUITES), pattern, selection.dtypes):
            run = functools.partial(run_entry, op, dtype, selection.max_samples)
            found[f"{suite}/{op.full_name}/{dtype}"] = run
    # The examples are scripts, which import one another by their bare names.
    sys.path.insert(0, str(EXAMPLES_FOLDER))
    for name in EXAMPLES:
        found[f"examples/{name}"] = functools.partial(run_example, name)
    for kind, loops in LOOPS.items():
        found |= {f"{kind}/{loop.__name__}": loop for loop in loops}
    return found
