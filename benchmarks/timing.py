"""Times contenders that take turns, so that the machine's load hits them all alike.

Each has a process of its own, so they share no allocator and no thread pool.
"""

import functools
import importlib
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import torch

from benchmarks.workloads import Decoding, Workload

# Idle threads spin for a while before they sleep, and would slow the next contender.
PAUSE_SECONDS = 0.02
COMPILED = "tpu, compiled"
CAPTURED = "tpu, captured"
# The contenders that use torch.compile, and their devices.
COMPILED_ON = {COMPILED: "tpu", "Inductor": "cuda"}


@dataclass
class Timing:
    first: float = 0.0
    rounds: list[float] = field(default_factory=list)
    peak_bytes: int = 0

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)

    def over(self, other: "Timing") -> list[float]:
        """Return the quartiles of the ratio between the two, round by round."""
        return statistics.quantiles(a / b for a, b in zip(self.rounds, other.rounds, strict=True))


def resident_bytes(counter: str) -> int:
    return 1024 * int(re.findall(rf"{counter}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def preparer(workload: Workload, contender: str) -> Callable[[], Callable[[], object]]:
    """Return a function that does a round's untimed part, and returns its timed part."""
    if contender == "JAX":
        run = importlib.import_module(f"benchmarks.twins.{workload.twin}").twin(workload)
        return run if isinstance(workload, Decoding) else lambda: run
    if contender == CAPTURED:
        run = workload.start_captured()
    elif contender in COMPILED_ON:
        run = workload.start(COMPILED_ON[contender], torch.compile)
    else:
        run = workload.start(contender)
    return lambda: run


def serve(connection: Connection, workload: Workload, contender: str) -> None:
    before = resident_bytes("VmRSS")
    prepare = preparer(workload, contender)
    connection.send(None)
    while connection.recv():
        run = prepare()
        started = time.perf_counter()
        result = run()
        seconds = time.perf_counter() - started
        connection.send((seconds, np.asarray(result), resident_bytes("VmHWM") - before))


def measure(workload: Workload, contenders: list[str]) -> dict[str, Timing]:
    context, connections = multiprocessing.get_context("spawn"), {}
    for contender in contenders:
        connections[contender], theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, workload, contender), daemon=True).start()
        theirs.close()
    for connection in connections.values():
        connection.recv()
    timings = {contender: Timing() for contender in contenders}
    agree = functools.partial(
        np.testing.assert_allclose, rtol=workload.tolerance, atol=workload.tolerance
    )
    for index in range(workload.warm_up_rounds + workload.rounds):
        results = {}
        for contender, timing in timings.items():
            time.sleep(PAUSE_SECONDS)
            connections[contender].send(True)
            seconds, results[contender], timing.peak_bytes = connections[contender].recv()
            agree(results[contender], results[contenders[0]], err_msg=f"{contender}, round {index}")
            if index == 0:
                timing.first = seconds
            elif index >= workload.warm_up_rounds:
                timing.rounds.append(seconds / workload.units)
    for connection in connections.values():
        connection.send(False)
    for process in context.active_children():
        process.join()
    return timings
