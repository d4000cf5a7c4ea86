"""How long a first step takes with an empty cache on disk, and with a full one."""

import dataclasses
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.contenders import Contender
from benchmarks.timing import Timing, measure
from benchmarks.workloads import Workload

REPEATS = 3


@dataclasses.dataclass
class Starts:
    """One contender's figures. Each Timing has a round for each repeat."""

    cold: Timing = dataclasses.field(default_factory=Timing)
    # The step of the same process once it has settled, if that was asked for.
    steady: Timing = dataclasses.field(default_factory=Timing)
    # Only ours are run again, with the cache that they have filled.
    warm: Timing = dataclasses.field(default_factory=Timing)


def measure_starts(
    workload: Workload, contenders: list[Contender], settles: bool = False
) -> dict[str, Starts]:
    starts: dict[str, Starts] = defaultdict(Starts)
    once = dataclasses.replace(workload, warm_up_rounds=1, rounds=0)
    for _ in range(REPEATS):
        with tempfile.TemporaryDirectory() as folder:
            cold = measure(workload if settles else once, contenders, Path(folder))
            warm = measure(once, [c for c in contenders if c.is_ours], Path(folder))
        for name, timing in cold.items():
            starts[name].cold.rounds.append(timing.first)
            if settles:
                starts[name].steady.rounds.append(timing.median)
        for name, timing in warm.items():
            np.testing.assert_array_equal(
                timing.first_result, cold[name].first_result, "the cache changed the loss"
            )
            starts[name].warm.rounds.append(timing.first)
            starts[name].warm.compiles += timing.compiles
    return dict(starts)
