"""Four ranks, each a thread, that use a group and then print the counters."""

import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.multi_threaded_pg import _install_threaded_pg


def whole(rank, x):
    dist.all_reduce(x)
    assert x.cpu().eq(6).all()


def halves(rank, x):
    dist.all_reduce(x, group=[dist.new_group(half) for half in ([0, 1], [2, 3])][rank // 2])
    assert x.cpu().eq(1 + rank // 2 * 4).all()


def backwards(rank, x):
    (dist.send if rank % 2 else dist.recv)(x, rank ^ 1)
    assert x.cpu().eq(rank | 1).all()


def donating(rank, x):
    """In the second round one rank has a parameter, whose memory is never given away."""
    for is_parameter in (False, rank == 1):
        total = x.expand(1 << 16, 8).clone().requires_grad_(is_parameter)
        (total * 2).sum().item()
        with torch.no_grad():
            dist.all_reduce(total)
        assert total.cpu().eq(6).all()


def as_rank(rank):
    torch.tpu.set_device(rank)
    dist.init_process_group(rank=rank, world_size=4, store=store, timeout=timedelta(seconds=60))
    globals()[sys.argv[1]](rank, torch.full((8,), float(rank)).tpu())


_install_threaded_pg()
torch._C._distributed_c10d._set_thread_isolation_mode(True)
store = dist.HashStore()
with ThreadPoolExecutor(4) as threads:
    list(threads.map(as_rank, range(4)))
print(torch.tpu.stats()["compiles"], torch.tpu.stats()["cache_hits"])
