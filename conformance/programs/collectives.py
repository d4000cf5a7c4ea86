"""Collectives, alone and within other programs, as the first rank of a job sees them.

They join the programs around them only in a dry run, which shows what a TPU would get. So a
workload that is to show them joined must not read a tensor, or must begin a dry run of its own.
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from conformance.programs.captured import replayed
from conformance.programs.job import RANKS, as_first_rank
from conformance.programs.models import STEPS, WIDTH, batch, blocks, train, training_step
from conformance.programs.recording import Workload
from torchtpu import tpu


def each_collective(x: Tensor) -> list[Tensor]:
    """Call those that can join a program, with other work before each."""
    total, copied = x.sin(), x.cos()
    gathered, scattered = x.new_empty(RANKS * len(x), WIDTH), x.new_empty(len(x) // RANKS, WIDTH)
    swapped = torch.empty_like(x)
    dist.all_reduce(total)
    dist.broadcast(copied, 0)
    dist.all_gather_into_tensor(gathered, total + copied)
    dist.reduce_scatter_tensor(scattered, x.exp(), dist.ReduceOp.AVG)
    dist.all_to_all_single(swapped, x.tanh())
    return [gathered * 2, scattered * 2, swapped * 2]


def split_blocks() -> nn.Module:
    plan = {"*.up": ColwiseParallel(), "*.down": RowwiseParallel()}
    return parallelize_module(blocks(2), init_device_mesh("tpu", (RANKS,)), plan)


def single() -> object:
    results = each_collective(batch(RANKS))
    # These must be packed or unpacked, or have no efficient reduction.
    view, product, rooted = batch().t()[1:], batch(), batch()
    pieces = [batch() for _ in range(RANKS)]
    dist.all_reduce(view)
    dist.all_reduce(product, dist.ReduceOp.PRODUCT)
    dist.reduce(rooted, 0)
    dist.all_gather(pieces, batch())
    return results, view, product, rooted, pieces


def ddp() -> object:
    """DDP reads what the ranks have exchanged about its buckets, so this is run for real."""
    model = DistributedDataParallel(blocks(2))
    return train(model, torch.optim.SGD(model.parameters(), lr=0.1))


def fsdp() -> object:
    model, mesh = blocks(3), init_device_mesh("tpu", (RANKS,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return train(model, torch.optim.AdamW(model.parameters()))


def tensor_parallel() -> object:
    model = split_blocks()
    # A foreach optimizer cannot take both the split weights and the whole ones.
    return train(model, torch.optim.SGD(model.parameters(), lr=0.1, foreach=False))


def spmd_safe() -> object:
    exchange = tpu.distributed.spmd_safe(each_collective)
    return [exchange(batch(RANKS)) for _ in range(STEPS)]


def compiled() -> object:
    model = split_blocks()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    return train(torch.compile(model, fullgraph=True), optimizer)


def captured() -> object:
    x = batch(RANKS)
    return replayed(lambda: each_collective(x))


def captured_ddp() -> object:
    """DDP needs real values until it has rebuilt its buckets, so only the replays are dry."""
    model, x = DistributedDataParallel(blocks(2)), batch()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(STEPS):
        training_step(model, optimizer, x)
    with tpu.dry_run():
        return replayed(lambda: training_step(model, optimizer, x))


WORKLOADS: list[Workload] = [
    as_first_rank(workload)
    for workload in (
        single,
        ddp,
        fsdp,
        tensor_parallel,
        spmd_safe,
        compiled,
        captured,
        captured_ddp,
    )
]
