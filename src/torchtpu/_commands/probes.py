"""What we assume of a TPU, and have had no chip to try. `doctor --full` runs each in a process.

Each probe's docstring is the assumption. They pass on the other backends too.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close

from _torchtpu_chips import count_gpus, find_tpus
from torchtpu._runtime import ask
from torchtpu.tpu import distributed, graphs, memory, numerics, ops, programs, shapes

PROBES: dict[str, Callable[[], None]] = {}
COMMAND = [sys.executable, "-m", "torchtpu._commands.probes"]


def _probe(function: Callable[[], None]) -> Callable[[], None]:
    PROBES[function.__name__] = function
    return function


def _require(holds: object, failure: object) -> None:
    if not holds:
        raise AssertionError(failure)


def _compare(function: Callable[..., Any], *inputs: torch.Tensor) -> None:
    with numerics.precision(numerics.Precision.HIGHEST):
        actual = function(*(tensor.to("tpu", copy=True) for tensor in inputs))
    assert_close(actual, function(*inputs), rtol=1e-4, atol=1e-4, check_device=False)


def _with_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    def both(x: torch.Tensor, *others: torch.Tensor) -> Any:
        output = function(x.requires_grad_(), *others)
        return output, torch.autograd.grad(output.square().sum(), x)

    return both


@_probe
def interface() -> None:
    """The plugin accepts the size of every struct that we pass."""
    misfits = ask("misfits")
    _require(not misfits, misfits)


@_probe
def layouts() -> None:
    """An array of any dtype comes back in row-major order, however the device lays it out."""
    for dtype in (torch.bool, torch.int8, torch.bfloat16, torch.int64, torch.complex64):
        _compare(lambda x: x.flip(1), torch.randint(3, (16, 130, 40)).to(dtype))


@_probe
def wide_types() -> None:
    """64-bit integers and floats work, and so do the bits that we work out for a float64."""
    _compare(lambda x: (x @ x, x.cumprod(0), x // 3), torch.randint(-5, 5, (6, 6)))
    _compare(
        lambda x: (x.signbit(), x.frexp(), torch.linalg.svdvals(x)), torch.randn(6, 6).double()
    )


@_probe
def precision() -> None:
    """A matmul keeps float32 at the highest precision, and is near it with one bfloat16 pass."""
    x = torch.randn(256, 256) / 16
    _compare(lambda x: x @ x, x)
    with numerics.precision(numerics.Precision.DEFAULT):
        assert_close((x.to("tpu") @ x.to("tpu")).cpu(), x @ x, rtol=0, atol=1e-2)


@_probe
def rounding() -> None:
    """The compiler merges no two ops, so an overflow on the way stays."""
    x = torch.rand(8) + 1
    _compare(lambda x: (x * 1e30 * 1e30 / 1e30, (x * 1e30 * 1e30 * 0).isnan()), x)
    # The product of the two divisors would be zero.
    _compare(lambda x: x * 1e-30 / 1e-25 / 1e-25, x)


@_probe
def indexing() -> None:
    """Gathers and scatters by comparing, and the gradient of max pooling, agree with the CPU."""
    x, index = torch.randn(64, 300), torch.randint(300, (64, 20))
    _compare(_with_gradient(lambda x, index: x.gather(1, index).sigmoid()), x, index)
    _compare(_with_gradient(lambda x: F.max_pool2d(x, 3, 2, 1)), torch.randn(2, 3, 9, 9).round())


@_probe
def many_arguments() -> None:
    """A program with over 2,000 arguments runs, and updates them in place."""

    def stepped(values: torch.Tensor) -> torch.Tensor:
        weights = [weight.clone() for weight in values]
        for weight in weights:
            weight.grad = weight.clone()
        optimizer = torch.optim.AdamW(weights, fused=True)
        optimizer.step()
        optimizer.step()
        return torch.stack(weights)

    _compare(stepped, torch.randn(420, 2))


@_probe
def padding() -> None:
    """Padded programs compile, and never read their padding."""
    with shapes.padding(shapes.Padding.FORCE):
        layer = _with_gradient(lambda x, weight: F.linear(x, weight).softmax(1).flatten(0, 1))
        _compare(layer, torch.randn(3, 13, 10), torch.randn(7, 10))


@_probe
def long_attention() -> None:
    """The loops of a long attention compile, and agree with the CPU."""
    attend = _with_gradient(lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True))
    _compare(attend, torch.randn(1, 2, 1100, 16) / 2)


@_probe
def experts() -> None:
    """XLA's ragged dot compiles, and takes empty groups."""
    sizes = torch.tensor([100, 0, 28, 128])
    multiply = _with_gradient(lambda x, weights, sizes: ops.ragged_dot(x, weights, sizes))
    _compare(multiply, torch.randn(256, 128) / 8, torch.randn(4, 128, 128) / 8, sizes)


@_probe
def memory_figures() -> None:
    """The plugin's figures for memory cover our tensors and a program's temporaries."""
    x = torch.ones(1024, 1024).to("tpu")
    (x @ x @ x).sum().item()
    _require(memory.max_memory_allocated() >= 2 * x.nbytes, memory.memory_stats())
    _require(memory.memory_reserved() >= x.nbytes, memory.memory_stats())


@_probe
def replay() -> None:
    """A captured step may update its inputs in place, again and again."""
    x, graph = torch.ones(8).to("tpu"), graphs.TPUGraph()
    with graphs.graph(graph):
        x.mul_(2)
    for _ in range(5):
        graph.replay()
    assert_close(x.cpu(), torch.full((8,), 32.0))


@_probe
def cache() -> None:
    """An executable that one process has stored loads in the next."""
    with tempfile.TemporaryDirectory() as folder:
        for part in ("rounding", "from_cache"):
            environment = {**os.environ, "TORCH_TPU_CACHE_DIR": folder}
            subprocess.run([*COMMAND, part], env=environment, check=True)


def _on_each_chip(part: str, runs: int = 1) -> None:
    """The ranks get a cache of their own, so that a second run loads what the first has stored."""
    chips = len(find_tpus()) or 2
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={chips}"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(runs if find_tpus() or not count_gpus() else 0):
            environment = {**os.environ, "TORCH_TPU_CACHE_DIR": folder}
            subprocess.run([*launcher, *local, *COMMAND[1:], part], env=environment, check=True)


@_probe
def ranks() -> None:
    """A rank on each chip of this host starts with the variables that we derive, and they meet."""
    _on_each_chip("as_rank", runs=2)


@_probe
def subgroups() -> None:
    """A group without the first chip reduces and gathers, and a chip sends to an earlier one."""
    _on_each_chip("in_subgroup")


@_probe
def lone_processes() -> None:
    """Two processes that are no job may each take one chip at the same time."""
    chips = range(2 if len(find_tpus()) != 1 else 1)
    environments = [{**os.environ, "TPU_VISIBLE_CHIPS": str(chip)} for chip in chips]
    both = [subprocess.Popen([*COMMAND, "long_attention"], env=each) for each in environments]
    statuses = [process.wait() for process in both]
    _require(not any(statuses), f"they exited with {statuses}")


def _from_cache() -> None:
    rounding()
    _require(programs.stats()["compiles"] == 0, programs.stats())


def _as_rank() -> None:
    dist.init_process_group("tpu_dist")
    rank, size = dist.get_rank(), dist.get_world_size()
    x = torch.ones(4, device="tpu")
    # Ranks may launch different programs between two collectives.
    for _ in range(rank):
        x.sin().sum().item()
    for dtype in (torch.float32, torch.float64, torch.complex64):
        dist.all_reduce(total := x.to(dtype, copy=True))
        assert_close(total.cpu(), torch.full((4,), size, dtype=dtype))
    distributed.spmd_safe(dist.all_reduce)(x)
    assert_close(x.cpu(), torch.full((4,), float(size)))
    dist.destroy_process_group()


def _in_subgroup() -> None:
    dist.init_process_group("tpu_dist")
    rank, size = dist.get_rank(), dist.get_world_size()
    later = list(range(size // 2, size))
    group: Any = dist.new_group(later)
    x = torch.full((4,), float(rank), device="tpu")
    if rank in later:
        dist.all_gather(parts := [torch.empty_like(x) for _ in later], x, group)
        dist.all_reduce(total := x.clone(), group=group)
        _require([part[0].item() for part in (*parts, total)] == [*later, sum(later)], parts)
    if rank == size - 1 > 0:
        dist.send(x, 0)
    elif rank == 0 < size - 1:
        dist.recv(x, size - 1)
        _require(x.tolist() == [size - 1] * 4, x)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.manual_seed(0)
    parts = {"from_cache": _from_cache, "as_rank": _as_rank, "in_subgroup": _in_subgroup}
    (PROBES | parts)[sys.argv[1]]()
