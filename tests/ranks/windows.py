"""Eager loops on two ranks, each a thread with its own device, whose collectives join programs."""

import contextlib
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from styles import Block, by_kind, line, split_by_columns
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.multi_threaded_pg import _install_threaded_pg

LAYERS, WIDTH, STEADY = 5, 16, 4
turn, together = threading.Lock(), threading.Barrier(2, timeout=60)


def new_model():
    with turn:
        torch.manual_seed(0)
        return nn.Sequential(*(Block(WIDTH) for _ in range(LAYERS)))


class Training:
    def __init__(self, model, device, share=(0, 1)):
        self.model, self.device, self.share, self.steps = model, device, share, 0
        self.optimizer = torch.optim.SGD(by_kind(model.parameters()), lr=0.05, momentum=0.9)

    def step(self, column=0):
        self.steps += 1
        x = torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(self.steps))
        x = x.chunk(self.share[1])[self.share[0]].to(self.device)
        self.optimizer.zero_grad()
        targets = x.index_select(1, torch.tensor([column] * WIDTH).to(self.device))
        loss = F.mse_loss(self.model(x), targets)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def weights(self):
        local = (p.to_local() if isinstance(p, DTensor) else p for p in self.model.parameters())
        return [p.detach().cpu() for p in local]


def sharded(model):
    mesh = line()
    for layer in model:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def follow(ours, theirs, steps):
    for _ in range(steps):
        loss = ours.step()
        dist.all_reduce(loss, dist.ReduceOp.AVG)
        torch.testing.assert_close(loss.cpu(), theirs.step(), rtol=1e-4, atol=1e-5)


def steady_programs(rank, ours, theirs):
    """Return the texts of those with collectives in one step of both ranks, on the first."""
    follow(ours, theirs, STEADY)
    together.wait()
    with torch.tpu.capture_programs() if rank == 0 else contextlib.nullcontext() as programs:
        together.wait()
        follow(ours, theirs, 1)
        together.wait()
    together.wait()
    texts = [(p.stablehlo_for("v6e"), p.launches // 2) for p in programs or ()]
    return [text for text, count in texts for _ in range(count) if collectives_in(text)]


def collectives_in(text):
    """Return the name of each, and whether a matmul neither needs it nor feeds it."""
    ancestors, kinds = {}, {}
    for name, op, operands in re.findall(r'^  (%\w+)\S* = "stablehlo\.(\w+)"\((.*?)\)', text, re.M):
        direct = re.findall(r"%\w+", operands)
        ancestors[name] = set(direct).union(*(ancestors.get(each, ()) for each in direct))
        kinds[name] = op
    matmuls = [name for name, op in kinds.items() if op == "dot_general"]
    return [
        (op, any(name not in ancestors[m] and m not in ancestors[name] for m in matmuls))
        for name, op in kinds.items()
        if op in ("all_gather", "reduce_scatter", "all_reduce")
    ]


def fsdp(rank):
    ours = Training(sharded(new_model().tpu()), "tpu", (rank, 2))
    theirs = Training(new_model(), "cpu")
    found = [each for text in steady_programs(rank, ours, theirs) for each in collectives_in(text)]
    if rank == 0:
        # Each pass begins with a gather that nothing can come before.
        assert found.count(("all_gather", True)) >= 2 * LAYERS - 2, found
        assert found.count(("reduce_scatter", True)) == LAYERS - 1, found
    before = ours.weights()
    with pytest.raises(RuntimeError, match="out of bounds" if rank else "rank"):
        ours.step(column=99 * rank).cpu()
    torch.testing.assert_close(ours.weights(), before, rtol=0, atol=0)


def ddp(rank):
    model = DistributedDataParallel(new_model().tpu(), bucket_cap_mb=0.004)
    ours, theirs = Training(model, "tpu", (rank, 2)), Training(new_model(), "cpu")
    follow(ours, theirs, 2)
    found = [each for text in steady_programs(rank, ours, theirs) for each in collectives_in(text)]
    assert rank or found.count(("all_reduce", True)) >= 3, found


def tensor_parallel(rank):
    ours = Training(split_by_columns(new_model().tpu(), line()), "tpu")
    texts = steady_programs(rank, ours, Training(new_model(), "cpu"))
    assert rank or sum("dot_general" in text for text in texts) >= 2 * LAYERS - 1


def differing_ranks(rank):
    """One rank reads a tensor in mid-step, or computes something more, so its windows differ."""
    model = sharded(new_model().tpu())
    ours, theirs = Training(model, "tpu", (rank, 2)), Training(new_model(), "cpu")
    follow(ours, theirs, STEADY)
    kept = []
    for look in (torch.Tensor.cpu, torch.sum):
        with model[2].register_forward_hook(
            lambda _, __, y, look=look: kept.append(look(y.detach())) if rank else None
        ):
            follow(ours, theirs, STEADY)
    follow(ours, theirs, 2)


def waiting_on_the_host(rank):
    """A rank waits for one that needs its collective, which it may be holding."""
    x = torch.ones(4, 4).tpu()
    for step in range(STEADY + 2):
        total = (x @ x).sum()
        dist.all_reduce(total)
        if step == STEADY:
            if rank:
                total.cpu()
            together.wait()
        assert (x @ x + total).sum().item() == 16 * (4 + 128)


def as_rank(rank, store):
    torch.tpu.set_device(rank)
    dist.init_process_group(rank=rank, world_size=2, store=store, timeout=timedelta(seconds=60))
    for check in sys.argv[1:]:
        globals()[check](rank)


_install_threaded_pg()
torch._C._distributed_c10d._set_thread_isolation_mode(True)
store = dist.HashStore()
with ThreadPoolExecutor(2) as threads:
    for each in [threads.submit(as_rank, rank, store) for rank in range(2)]:
        each.result()
