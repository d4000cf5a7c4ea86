"""The cost model's seconds and bytes for each kind of workload."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F

from benchmarks import estimates
from benchmarks.published import rebuilt
from benchmarks.workloads import SMALL_GPT, GPTTraining

HERTZ = {"v5e": 1.5e9, "v6e": 1.75e9, "tpu7x": 2.2e9}
# The published runs left float32 at the one bfloat16 pass that JAX and PyTorch/XLA give it.
ONE_PASS = torch.tpu.Precision.DEFAULT


class Estimate(NamedTuple):
    seconds: float
    bytes: int = 0


def planned(tpu: str, script: Path, *arguments: str) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "plan.json")
        options = [f"--tpu={tpu}", "--dry", "--steps=4", "--estimator=model", f"--json={saved}"]
        command = [sys.executable, "-m", "torchtpu", "plan", *options, script, *arguments]
        result = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | {"TORCH_TPU_KERNELS": "tuned"}
        )
        if not saved.exists() or (plan := json.loads(saved.read_text()))["raised"]:
            sys.exit(result.stderr)
    return plan


def of_run(tpu: str, run: rebuilt.Run) -> Estimate:
    """The host is left out, since a plan measures this machine's and does not model it."""
    plan = planned(tpu, Path(rebuilt.__file__), json.dumps(asdict(run)))
    on_device = sum(plan["seconds_by_kind"][kind] for kind in ("compute", "memory", "links"))
    return Estimate(on_device, plan["peak_hbm_bytes"])


def of_all_gather(tpu: str, dtype: str, *sizes: int) -> Estimate:
    """Four ranks gather an array of the given sizes."""
    script = Path(__file__).with_name("gathering.py")
    return Estimate(planned(tpu, script, dtype, *map(str, sizes))["seconds_by_kind"]["links"])


def _timed(estimate: torch.tpu.Estimate, generation: str) -> Estimate:
    if estimate.estimator != "model":
        sys.exit("this checks the cost model, so run it where libtpu is not installed")
    return Estimate(estimate.launched_cycles / HERTZ[generation], estimate.peak_hbm_bytes)


def of_function(topology: str, function, *shapes: tuple[int, ...], dtype=torch.bfloat16):
    with torch.tpu.dry_run(), torch.tpu.precision(ONE_PASS):
        inputs = [torch.zeros(shape, dtype=dtype).to("tpu") for shape in shapes]
        with torch.tpu.padding(torch.tpu.Padding.OFF), torch.tpu.capture_programs() as programs:
            _needed = function(*inputs)
    return _timed(torch.tpu.estimate(programs, topology), topology.partition(":")[0])


def of_gpt(workload: GPTTraining, as_one_program: bool) -> Estimate:
    """The one program is the text that JAX writes for the workload's twin."""
    return _timed(
        (estimates.twins if as_one_program else estimates.ours)(workload, ONE_PASS), "v6e"
    )


def of_small_layers() -> Estimate:
    """A forward and a backward pass through four layers of width 256."""
    with torch.tpu.dry_run(), torch.tpu.precision(ONE_PASS):
        layers, x = SMALL_GPT.model().blocks.to("tpu"), torch.zeros(4, 128, 256).to("tpu")
        with torch.tpu.capture_programs() as programs:
            F.mse_loss(layers(x), x).backward()
    return _timed(torch.tpu.estimate(programs, "v6e:1x1"), "v6e")
