"""A job whose other ranks are simulated, as those of `torchtpu plan` are.

A plan changes its process for good. This job ends with its workload, so others may follow it.
"""

import functools
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import FakeProcessGroup

from conformance.programs.recording import Workload
from torchtpu import _groups

RANKS = 4
BACKEND = "simulated_tpu"


def create_backend(options: Any, _backend_options: object) -> Any:
    """A group that is given no peers takes its other ranks for copies of this one."""
    host = FakeProcessGroup._create_internal(options.group_rank, options.group_size)
    return _groups.backend_over(host, [], options)


def as_first_rank(workload: Workload) -> Workload:
    @functools.wraps(workload)
    def run() -> object:
        devices = ["tpu", "cpu"]
        dist.Backend.register_backend(BACKEND, create_backend, extended_api=True, devices=devices)
        dist.init_process_group(BACKEND, store=dist.HashStore(), rank=0, world_size=RANKS)
        try:
            return workload()
        finally:
            dist.destroy_process_group()

    return run
