"""Times contenders that take turns, so that the machine's load hits them all alike.

Each has a process of its own, so they share no allocator and no thread pool.
"""

import functools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from benchmarks import memory
from benchmarks.contenders import LLAMA_CPP, UNQUANTISED, Contender
from benchmarks.workloads import Workload

# Idle threads spin for a while before they sleep, and would slow the next contender.
PAUSE_SECONDS = 0.02


@dataclass
class Timing:
    first: float = 0.0
    rounds: list[float] = field(default_factory=list)
    # What starting the runtime added to the process, and the most that the workload added to that.
    start_up_bytes: int = 0
    peak_bytes: int = 0
    compiles: int = 0
    # Those of a unit in the last round. Only ours count them.
    launches: float = 0
    first_result: np.ndarray | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)

    def over(self, other: "Timing") -> list[float]:
        """Return the quartiles of the ratio between the two, round by round."""
        return statistics.quantiles(a / b for a, b in zip(self.rounds, other.rounds, strict=True))


def serve(
    connection: Connection, workload: Workload, contender: Contender, scratch: str, cache: str
) -> None:
    """Run a round for each True that arrives, and answer the last False with the other figures."""
    # Inductor keeps its kernels in the folder that is named, and its headers in the temporary one.
    tempfile.tempdir = os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(dir=scratch)
    os.environ["TORCH_TPU_CACHE_DIR"] = cache
    imported = memory.resident_bytes()
    contender.start_up()
    started_up = memory.resident_bytes()
    prepare = contender.set_up(workload)
    contender.wait()
    # Weights come from a model on the host, which is dropped by now and is no part of the work.
    memory.reset_peak()
    connection.send(None)
    before = counts = torch.tpu.stats() if contender.is_ours else Counter()
    while connection.recv():
        run = prepare()
        started = time.perf_counter()
        result = run()
        contender.wait()
        connection.send((time.perf_counter() - started, np.asarray(result)))
        before, counts = counts, torch.tpu.stats() if contender.is_ours else counts
    peak = memory.peak_bytes() - started_up
    launches = (counts["launches"] - before["launches"]) / workload.units
    connection.send((started_up - imported, peak, counts["compiles"], launches))


def take_turns(workload: Workload, connections: dict[str, Connection]) -> dict[str, Timing]:
    for connection in connections.values():
        connection.recv()
    timings = {name: Timing() for name in connections}
    agree = functools.partial(
        np.testing.assert_allclose, rtol=workload.tolerance, atol=workload.tolerance
    )
    for index in range(workload.warm_up_rounds + workload.rounds):
        results = []
        for name, timing in timings.items():
            time.sleep(PAUSE_SECONDS)
            connections[name].send(True)
            seconds, result = connections[name].recv()
            results.append(result)
            if name not in (UNQUANTISED, LLAMA_CPP):
                agree(result, results[0], err_msg=f"{name}, round {index}")
            if index == 0:
                timing.first, timing.first_result = seconds, result
            elif index >= workload.warm_up_rounds:
                timing.rounds.append(seconds / workload.units)
    for name, timing in timings.items():
        connections[name].send(False)
        timing.start_up_bytes, timing.peak_bytes, timing.compiles, timing.launches = connections[
            name
        ].recv()
    return timings


def measure(
    workload: Workload, contenders: list[Contender], caches: Path | None = None
) -> dict[str, Timing]:
    """Each of ours has its own cache in the folder `caches`. Every other cache starts empty."""
    context, connections = multiprocessing.get_context("spawn"), {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for contender in contenders:
            connections[contender.name], theirs = context.Pipe()
            cache = str(caches / contender.name) if caches else "off"
            arguments = theirs, workload, contender, scratch, cache
            with mock.patch.dict(os.environ, contender.environment):
                context.Process(target=serve, args=arguments, daemon=True).start()
            theirs.close()
        timings = take_turns(workload, connections)
        for process in context.active_children():
            process.join()
    return timings
