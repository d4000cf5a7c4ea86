"""Trains in the style of PyTorch/XLA's examples, and holds the result to one large batch."""

# isort: off
import torch_xla
import sys

import torch
import torch.distributed as dist
import torch_xla.core.xla_model as xm
import torch_xla.distributed.parallel_loader as pl
import torch_xla.distributed.xla_backend
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr

torch.manual_seed(0)
BATCHES, MODEL = torch.randn(3, 4, 2), torch.nn.Linear(2, 1)


def collectives(rank, size):
    ranks, own = torch.arange(size), torch.full((size,), rank + 1.0, device="xla")
    assert xm.all_reduce(xm.REDUCE_SUM, own, scale=2).tolist() == [size * (size + 1)] * size
    assert xm.all_gather(own[:1]).tolist() == (ranks + 1).tolist()
    assert xm.reduce_scatter(xm.REDUCE_MAX, own, 1.0, 0, size).tolist() == [size]
    assert xm.all_to_all(own, 0, 0, size).tolist() == (ranks + 1).tolist()
    assert xm.all_reduce("sum", own, groups=[[each] for each in range(size)]).equal(own)
    assert xm.mesh_reduce("ranks", rank, list) == ranks.tolist()
    xm.collective_broadcast([own])
    assert own.tolist() == [1] * size


def train(index, file):
    device, rank, size = torch_xla.device(), xr.global_ordinal(), xr.world_size()
    dist.init_process_group("xla", init_method="xla://")
    collectives(rank, size)
    model, reference, logged = torch.nn.Linear(2, 1).to(device), MODEL, []
    model.load_state_dict(reference.state_dict())
    optimizer, on_host = (torch.optim.SGD(m.parameters(), 0.1) for m in (model, reference))
    loader = pl.MpDeviceLoader([{"x": batch.chunk(size)[rank]} for batch in BATCHES], device)
    for batch, whole in zip(loader, BATCHES, strict=True):
        model(batch["x"]).square().mean().backward()
        xm.optimizer_step(optimizer)
        xm.add_step_closure(logged.append, (index,))
        reference(whole).square().mean().backward()
        on_host.step()
    torch_xla.sync(wait=True)
    xm.save(model.state_dict(), file)
    xm.rendezvous("saved")
    torch.testing.assert_close(torch.load(file), reference.state_dict())
    xm.master_print(size, "ranks logged", len(logged))


if __name__ == "__main__":
    xmp.spawn(train, (sys.argv[1],), nprocs=int(sys.argv[2]))
