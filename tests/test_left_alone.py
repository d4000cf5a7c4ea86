"""A script that never names `tpu` behaves as it does without this package."""

import pytest
from parity import run_python, torchrun

USAGE = """
import os, pickle, sys, torch, torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)
model = nn.DataParallel(nn.Sequential(nn.Linear(2, 2), nn.Dropout()))
optimizer = torch.optim.AdamW(model.parameters())
with torch.profiler.profile(profile_memory=True) as profile, torch.random.fork_rng():
    for batch in torch.utils.data.DataLoader(torch.rand(4, 2), 2, num_workers=1, pin_memory=True):
        checkpoint(model, batch, use_reentrant=False).sum().backward()
        optimizer.step()
print(list(model.parameters()), profile.key_averages().table().splitlines()[1].split())
if not (child := os.fork()):
    os._exit(len(model(batch)))
print(os.waitpid(child, 0)[1])

for function in (dist.init_process_group, torch.from_dlpack):
    print(pickle.loads(pickle.dumps(function)) is function)
print(torch.from_dlpack(batch.numpy()))
dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(batch, group=dist.new_group([0]))
dist.barrier()
dist.broadcast_object_list([1])
print(nn.parallel.DistributedDataParallel(model.module)(batch))
dist.destroy_process_group()
if "inductor" in sys.argv:
    print(torch.compile(lambda x: x.sin() + 1)(batch))
print("libtorchtpu.so" in open("/proc/self/maps").read())
"""


@pytest.mark.parametrize("extra", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_work_on_the_cpu_prints_the_same_and_starts_nothing(extra):
    ours, plain = (
        run_python("-c", USAGE, extra, timeout=300, TORCH_DEVICE_BACKEND_AUTOLOAD=loads)
        for loads in "10"
    )
    assert (ours.returncode, plain.returncode) == (0, 0), ours.stderr + plain.stderr
    assert ours.stdout == plain.stdout


@pytest.mark.slow
def test_ranks_with_no_named_backend_may_come_to_the_device_at_different_times(tmp_path):
    (tmp_path / "job.py").write_text("""if True:
        import torch, torch.distributed as dist
        dist.init_process_group()
        rank, x = dist.get_rank(), torch.ones(2)
        dist.all_reduce(x)
        assert not torch.tpu.is_initialized()
        if rank == 0:
            x.to("tpu").sum().item()
        dist.barrier()
        if rank < 2:
            x = x.to("tpu") + rank
            dist.send(x, 0) if rank else dist.recv(x, 1)
        dist.all_reduce(x := x.to("tpu"))
        assert x.tolist() == [11, 11]
        dist.destroy_process_group()
    """)
    result = torchrun(3, tmp_path / "job.py")
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_the_listed_exceptions_end_with_the_variable():
    script = """if True:
        import os, torch
        backward = lambda: torch.ones((), requires_grad=True).backward()
        backward()
        if not (child := os.fork()):
            try:
                os._exit(backward() or 0)
            finally:
                os._exit(1)
        (batch,) = torch.utils.data.DataLoader(torch.ones(1), pin_memory=True)
        print(torch.accelerator.is_available(), os.waitpid(child, 0)[1] != 0, batch.is_pinned())
    """
    outputs = [run_python("-c", script, TORCH_DEVICE_BACKEND_AUTOLOAD=on).stdout for on in "10"]
    assert outputs == ["True True True\n", "False False False\n"]
