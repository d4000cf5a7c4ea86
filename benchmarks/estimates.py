"""Compares a training step with its twin on a TPU, by estimates. Nothing is run."""

import torch

from benchmarks.workloads import GPTTraining
from torchtpu.tpu.numerics import Precision

TOPOLOGY = "v6e:1x1"


def ours(workload: GPTTraining, precision: Precision = Precision.HIGHEST) -> torch.tpu.Estimate:
    with torch.tpu.dry_run(), torch.tpu.precision(precision):
        step = workload.start("tpu")
        for _ in range(workload.warm_up_rounds):
            step()
        with torch.tpu.capture_programs() as programs:
            step()
    return torch.tpu.estimate(programs, TOPOLOGY)


def twins(workload: GPTTraining, precision: Precision = Precision.HIGHEST) -> torch.tpu.Estimate:
    from benchmarks.twins.gpt import stablehlo_for_tpu  # It imports JAX.

    text = stablehlo_for_tpu(workload, precision.name.lower())
    return torch.tpu.estimate([torch.tpu.Program(text, [])], TOPOLOGY)
