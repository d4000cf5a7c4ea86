"""Trains in each named parallel style, and compares with one process on the CPU."""

import contextlib
import copy
import gc
import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

STEPS = 6


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


def new_model(width=16):
    torch.manual_seed(0)
    model = nn.Sequential(Block(width), Block(width))
    model.register_buffer("scale", torch.tensor(2.0))
    return model


def by_kind(parameters):
    """As on CUDA, one foreach op cannot take both tensors and DTensors."""
    groups = {}
    for parameter in parameters:
        groups.setdefault(isinstance(parameter, DTensor), []).append(parameter)
    return [{"params": group} for group in groups.values()]


def train(model, device, share=(0, 1), steps=range(STEPS), optimizer=None, width=16):
    """Yield each step's loss. `share` is this rank's part of a batch, and the count of parts."""
    optimizer = optimizer or torch.optim.AdamW(by_kind(model.parameters()), lr=1e-2)
    for step in steps:
        x = torch.randn(8, 4, width, generator=torch.Generator().manual_seed(step))
        x = x.chunk(share[1])[share[0]].to(device)
        optimizer.zero_grad()
        loss = F.mse_loss(model(x).float(), x.sin())
        loss.backward()
        optimizer.step()
        yield loss.detach()


def follows_cpu(model, share=(0, 1), rtol=1e-4):
    losses = []
    for step, loss in enumerate(train(model, "tpu", share)):
        dist.all_reduce(loss, dist.ReduceOp.AVG)
        losses.append(loss.cpu())
        if step == 2:
            torch.tpu.reset_stats()
        if step == STEPS - 2:
            comparisons = torch.tpu.stats()["rank_comparisons"]
    assert torch.tpu.stats()["compiles"] == 0
    assert torch.tpu.stats()["rank_comparisons"] == comparisons
    torch.testing.assert_close(losses, list(train(new_model(), "cpu")), rtol=rtol, atol=0)


def world_share():
    return dist.get_rank(), dist.get_world_size()


def line():
    return init_device_mesh("tpu", (dist.get_world_size(),))


def sharded(model, mesh, **options):
    for module in [*model, model]:
        fully_shard(module, mesh=mesh, **options)
    return model


def split_by_columns(model, mesh):
    return parallelize_module(model, mesh, {"*.up": ColwiseParallel(), "*.down": RowwiseParallel()})


def ddp(wrap):
    rank = dist.get_rank()
    model = new_model().to(rank)
    model.scale += rank
    follows_cpu(wrap(DistributedDataParallel(model, device_ids=[rank])), world_share())
    assert model.scale.item() == 2


def ddp_options(wrap):
    def gradients(model, device, shares):
        for index, x in enumerate(shares):
            with getattr(model, "no_sync" if index == 0 else "", contextlib.nullcontext)():
                (model(x.to(device)).square().mean() / len(shares)).backward()
        return [p.grad if p.grad is None else p.grad.cpu() for p in model.parameters()]

    ours, theirs = new_model(), new_model()
    batches = torch.randn(dist.get_world_size(), 2, 3, 16)
    for model in (ours, theirs):
        model[0].unused = nn.Parameter(torch.ones(2))
    ours = wrap(DistributedDataParallel(ours.tpu(), find_unused_parameters=True))
    expected = gradients(theirs, "cpu", batches.flatten(0, 1))
    torch.testing.assert_close(gradients(ours, "tpu", batches[dist.get_rank()]), expected)


def sync_batch_norm(_):
    def step(model, x):
        model(x).sin().mean().backward()
        return [p.grad for p in model.parameters()], list(model.buffers())

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(2, 3, 1, bias=False), nn.BatchNorm1d(3))
    x = torch.randn(dist.get_world_size(), 4, 2, 5)
    synchronised = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model).tpu())
    actual = step(DistributedDataParallel(synchronised), x[dist.get_rank()].tpu())
    torch.testing.assert_close(actual, step(model, x.flatten(0, 1)), check_device=False)


def tensor(wrap):
    follows_cpu(wrap(split_by_columns(new_model().tpu(), line())))


def sequence(wrap):
    model, mesh = new_model().tpu(), line()
    plan = {
        "*.norm": SequenceParallel(),
        "*.up": ColwiseParallel(input_layouts=Shard(1)),
        "*.down": RowwiseParallel(output_layouts=Shard(1)),
    }
    parallelize_module(model, mesh, plan)
    split = PrepareModuleInput(
        input_layouts=Replicate(), desired_input_layouts=Shard(1), use_local_output=True
    )
    join = PrepareModuleOutput(output_layouts=Shard(1), desired_output_layouts=Replicate())
    parallelize_module(parallelize_module(model, mesh, split), mesh, join)
    follows_cpu(wrap(model))


def fsdp(wrap):
    model = new_model()
    for block in model:
        block.forward = wrap(block.forward)
    follows_cpu(sharded(model, line()), world_share())


def fsdp_bfloat16(wrap):
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    follows_cpu(wrap(sharded(new_model(), line(), mp_policy=policy)), world_share(), rtol=2e-2)


def grid(wrap):
    mesh = init_device_mesh("tpu", (2, 2), mesh_dim_names=("data", "tensor"))
    model = split_by_columns(new_model().tpu(), mesh["tensor"])
    for block in model:
        block.forward = wrap(block.forward)
    follows_cpu(sharded(model, mesh["data"]), (mesh["data"].get_local_rank(), 2))


def memory(_):
    def held(shard):
        gc.collect()
        before = torch.tpu.memory_allocated()
        model = shard(new_model(width=256))
        optimizer = torch.optim.AdamW(model.parameters())
        list(train(model, "tpu", steps=range(2), optimizer=optimizer, width=256))
        optimizer.zero_grad()
        return torch.tpu.memory_allocated() - before

    whole, part = held(lambda model: model.tpu()), held(lambda model: sharded(model, line()))
    assert 0.2 * whole < part <= 0.35 * whole


def fitted(wrap_model, share):
    """Train in a share of the memory that a step takes, to the same gradients."""

    def gradients():
        gc.collect()
        model.zero_grad()
        before = torch.tpu.memory_allocated()
        torch.tpu.reset_peak_memory_stats()
        model(x).square().mean().backward()
        found = [getattr(p.grad, "_local_tensor", p.grad).cpu() for p in model.parameters()]
        return found, before, torch.tpu.max_memory_allocated() - before

    torch.manual_seed(0)
    model = wrap_model(nn.Sequential(*(Block(64) for _ in range(12))).tpu())
    x = torch.randn(512, 64).tpu() + dist.get_rank()
    gradients()
    expected, before, needed = gradients()
    total = torch.tpu.get_device_properties().total_memory
    torch.tpu.set_per_process_memory_fraction((before + share * needed) / total)
    torch.tpu.reset_stats()
    actual, _, taken = gradients()
    torch.testing.assert_close(actual, expected)
    assert taken <= share * needed
    assert torch.tpu.stats()["recomputed_bytes"] > 0
    torch.tpu.set_per_process_memory_fraction(1.0)


def ddp_recomputed(_):
    fitted(DistributedDataParallel, 0.45)


def fsdp_recomputed(_):
    fitted(lambda model: sharded(model, line()), 0.8)


def fsdp_offloaded(_):
    model = sharded(new_model(), line(), offload_policy=CPUOffloadPolicy())
    follows_cpu(model, world_share())
    torch.tpu.reset_stats()
    model(torch.ones(2, 16).tpu())
    assert torch.tpu.stats()["host_reads"] == 0


def resumable():
    model = sharded(new_model(), line())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    return model, optimizer


def save(_):
    model, optimizer = resumable()
    list(train(model, "tpu", world_share(), range(3), optimizer))
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    checkpoint.save(state, checkpoint_id=os.environ["CHECKPOINT"])


def load(_):
    model, optimizer = resumable()
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    checkpoint.load(state, checkpoint_id=os.environ["CHECKPOINT"])
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    losses = torch.stack(list(train(model, "tpu", world_share(), range(3, STEPS), optimizer)))
    dist.all_reduce(losses, dist.ReduceOp.AVG)
    expected = torch.stack(list(train(new_model(), "cpu"))[3:])
    torch.testing.assert_close(losses.cpu(), expected, rtol=1e-4, atol=0)
    assert isinstance(model[0].up.weight, DTensor)


if __name__ == "__main__":
    torch.tpu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group()
    for style in sys.argv[1:]:
        name, _, compiled = style.partition(":")
        globals()[name](torch.compile if compiled else lambda model: model)
    dist.destroy_process_group()
    print("passed")
