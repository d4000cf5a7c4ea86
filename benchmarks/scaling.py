"""How compiling grows with depth, and recording with the ops in a step."""

import dataclasses
import time

import torch

from benchmarks.timing import resident_bytes
from benchmarks.workloads import SMALL_GPT, Chain


def compile_seconds(layers: int) -> float:
    """Return the compile time of the first step of the small GPT at another depth."""
    config = dataclasses.replace(SMALL_GPT.config, layers=layers)
    dataclasses.replace(SMALL_GPT, config=config).start("tpu")()
    torch.tpu.synchronize()
    return torch.tpu.stats()["compile_seconds"]


def recording(ops: int) -> tuple[float, int]:
    """Return the best time for a chain of ops with no read, and the host memory that it adds."""
    Chain(name="", units=1000, rounds=0).start("tpu")()
    chain, seconds = Chain(name="", units=ops, rounds=0).start("tpu"), []
    before = resident_bytes("VmRSS")
    for _ in range(5):
        started = time.perf_counter()
        chain()
        seconds.append(time.perf_counter() - started)
    return min(seconds), resident_bytes("VmHWM") - before
