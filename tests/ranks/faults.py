"""Goes wrong in the named way on two ranks, and prints what each one saw."""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist


def report(name, action):
    try:
        action()
        torch.tpu.synchronize()
    except (RuntimeError, IndexError) as error:
        os.write(1, f"{name} {rank}: {type(error).__name__}: {error}\n".encode())
    dist.barrier(host)


def group():
    return dist.new_group(timeout=timedelta(seconds=3))


def skipped():
    ranks = group()
    if rank == 0:
        dist.all_gather_into_tensor(torch.empty(4).tpu(), torch.ones(2).tpu(), group=ranks)


def mismatched():
    dist.all_reduce(torch.ones(2 + rank).tpu(), group=group())


def strayed():
    """The ranks no longer compare a loop that has settled, and then one of them leaves it."""
    ranks = dist.new_group()
    for step in range(6):
        dist.all_reduce(torch.ones(2 + rank * (step == 5)).tpu(), group=ranks)


def unsent():
    ranks = group()
    if rank == 0:
        dist.recv(torch.ones(2).tpu(), 1, group=ranks)


def diverged():
    """Rank 0 reads and computes between collectives. That is no fault."""
    x = torch.ones(3).tpu()
    for step in range(3):
        dist.all_reduce(x := x + 1)
        if rank == 0:
            assert (x * step).sum().item() == [0, 30, 132][step]
    assert x.tolist() == [22] * 3


def poisoned():
    """Rank 1 has a bad token in the last step, when the ranks no longer compare."""
    torch.manual_seed(0)
    model = torch.nn.Embedding(5, 2).tpu()
    shared = torch.nn.parallel.DistributedDataParallel(model, process_group=dist.new_group())
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(6):
        before = model.weight.tolist()
        try:
            optimizer.zero_grad()
            shared(torch.tensor([1 + 8 * rank * (step == 5)]).tpu()).sum().backward()
            optimizer.step()
        except (RuntimeError, IndexError):
            assert (step, optimizer.state[model.weight]["step"]) == (5, 5)
            assert model.weight.tolist() == before
            raise


def dead():
    dist.barrier()
    if rank == 1:
        os._exit(0)
    try:
        dist.broadcast(x := torch.ones(2).tpu(), 1)
        x.cpu()
    except dist.DistBackendError as error:
        print("dead 0:", error)


def unread():
    """Rank 0 exits without reading, which must not cost rank 1 its result."""
    x = torch.ones(64, 64).tpu()
    dist.all_reduce(x := (x @ x).tanh())
    if rank == 1:
        print("unread 1:", x[0, 0].item())


own = torch.device("tpu", int(os.environ["LOCAL_RANK"]))
dist.init_process_group("tpu", timeout=timedelta(seconds=60), device_id=own)
rank, host = dist.get_rank(), dist.new_group(backend="gloo")
*faults, ending = sys.argv[1:]
for fault in faults:
    report(fault, globals()[fault])
globals()[ending]()
