"""How much faster two ranks under DDP train than one, when each has half of the cores."""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks.timing import PAUSE_SECONDS, Timing
from benchmarks.workloads import SMALL_GPT

# For each device, a step alone and a step under DDP.
Timings = dict[str, tuple[Timing, Timing]]


def as_rank(rank: int, folder: str) -> Timings:
    cores = sorted(os.sched_getaffinity(0))[rank::2]
    os.sched_setaffinity(0, cores)
    torch.set_num_threads(len(cores))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(
        "cpu:gloo,tpu:tpu_dist", f"file://{folder}/store", rank=rank, world_size=2
    )
    gloo = dist.new_group(backend="gloo")
    timings: Timings = {device: (Timing(), Timing()) for device in ("tpu", "cpu")}
    contenders = []
    for device, (alone, together) in timings.items():
        # The second rank rests while the first trains alone.
        contenders.append((alone, SMALL_GPT.start(device) if rank == 0 else lambda: None))
        contenders.append((together, SMALL_GPT.start(device, DistributedDataParallel)))
    for index in range(SMALL_GPT.warm_up_rounds + SMALL_GPT.rounds):
        for timing, step in contenders:
            time.sleep(PAUSE_SECONDS)
            dist.barrier(gloo)
            started = time.perf_counter()
            step()
            torch.tpu.synchronize()
            dist.barrier(gloo)
            if index >= SMALL_GPT.warm_up_rounds:
                timing.rounds.append(time.perf_counter() - started)
    dist.destroy_process_group()
    return timings


def measure_ddp() -> Timings:
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(2, context) as pool:
        first, _ = pool.map(as_rank, range(2), [folder] * 2)
    return first
