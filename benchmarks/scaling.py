"""How compiling grows with depth, and recording with the ops in a step."""

import dataclasses
import timeit

import torch

from benchmarks.memory import peak_bytes, resident_bytes
from benchmarks.workloads import SMALL_GPT, Chain


def compile_seconds(layers: int) -> float:
    """Return the compile time of the first step of the small GPT at another depth."""
    config = dataclasses.replace(SMALL_GPT.config, layers=layers)
    dataclasses.replace(SMALL_GPT, config=config).start("tpu")()
    torch.tpu.synchronize()
    return torch.tpu.stats()["compile_seconds"]


def recording(counts: tuple[int, ...]) -> list[tuple[float, int]]:
    """Return the best time for chains of ops with no read, and the host memory that each adds."""
    Chain(name="", units=1000, rounds=0).start("tpu")()
    chains = [Chain(name="", units=ops, rounds=0).start("tpu") for ops in counts]
    before, added = resident_bytes(), []
    for chain in chains:
        chain()
        added.append(peak_bytes() - before)
    # The chains take turns of equally many ops, so that the machine's load hits them all alike.
    turns = [
        [
            timeit.timeit(chain, number=max(counts) // ops) * ops / max(counts)
            for chain, ops in zip(chains, counts, strict=True)
        ]
        for _ in range(3)
    ]
    return list(zip(map(min, *turns), added, strict=True))
