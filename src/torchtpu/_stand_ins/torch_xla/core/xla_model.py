"""The calls that a training loop for PyTorch/XLA makes."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchtpu import tpu
from torchtpu.tpu.devices import Device, index_of

from .. import runtime
from ._collectives import (
    Groups,
    all_gather,
    all_reduce,
    all_to_all,
    collective_broadcast,
    mesh_reduce,
    on_host,
    reduce_scatter,
    rendezvous,
)

__all__ = ["all_gather", "all_to_all", "mesh_reduce", "reduce_scatter", "rendezvous"]

REDUCE_SUM, REDUCE_MUL, REDUCE_MIN, REDUCE_MAX = "sum", "mul", "min", "max"
REDUCE_AND, REDUCE_OR = "and", "or"

get_ordinal, get_local_ordinal = runtime.global_ordinal, runtime.local_ordinal
xrt_world_size = runtime.world_size

_closures: list[tuple[Callable[..., Any], Sequence[Any]]] = []


def xla_device(n: int | None = None, devkind: str | None = None) -> torch.device:
    return torch.device("tpu", index_of(n))


def get_xla_supported_devices(devkind: Any = None, max_devices: int | None = None) -> list[str]:
    return [f"tpu:{index}" for index in range(tpu.device_count())][:max_devices]


def xla_device_hw(device: Device) -> str:
    return runtime.device_type()


def is_master_ordinal(local: bool = True) -> bool:
    return (get_local_ordinal() if local else get_ordinal()) == 0


def master_print(*args: Any, fd: Any = None, local: bool = False, flush: bool = False) -> None:
    if is_master_ordinal(local):
        print(*args, file=fd, flush=flush)


def add_step_closure(
    closure: Callable[..., Any], args: Sequence[Any] = (), run_async: bool = False
) -> None:
    _closures.append((closure, args))


def mark_step(wait: bool = False, reset_scope: bool = True) -> None:
    """Run the step's closures. The device needs no mark, since it finds the steps by itself."""
    if wait:
        wait_device_ops()
    due, _closures[:] = _closures[:], []
    for closure, args in due:
        closure(*args)


def wait_device_ops(devices: Sequence[Device] = ()) -> None:
    for device in devices or [None]:
        tpu.synchronize(device)


def reduce_gradients(
    optimizer: torch.optim.Optimizer, groups: Groups = None, pin_layout: bool = True
) -> None:
    """The sum is divided by the size of the whole job, even within groups."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    all_reduce(REDUCE_SUM, gradients, 1 / runtime.world_size(), groups)


def optimizer_step(
    optimizer: torch.optim.Optimizer,
    barrier: bool = False,
    optimizer_args: dict[str, Any] | None = None,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Any:
    reduce_gradients(optimizer, groups)
    loss = optimizer.step(**optimizer_args or {})
    if barrier:
        mark_step()
    return loss


def broadcast_master_param(model: torch.nn.Module) -> None:
    collective_broadcast([*model.parameters(), *model.buffers()])


def save(
    data: Any, file_or_path: Any, master_only: bool = True, global_master: bool = False
) -> None:
    """The file holds tensors on the CPU."""
    if not master_only or is_master_ordinal(local=not global_master):
        torch.save(on_host(data), file_or_path)


def send_cpu_data_to_device(datas: Any, device: Device) -> Any:
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.to(device), datas)


def set_rng_state(seed: int, device: Device = None) -> None:
    tpu.random.default_generator(device).manual_seed(seed)


def get_memory_info(device: Device = None) -> dict[str, int]:
    return {
        "bytes_used": tpu.memory_allocated(device),
        "peak_bytes_used": tpu.max_memory_allocated(device),
        "bytes_limit": tpu.mem_get_info(device)[1],
    }


class RateTracker:
    """Counts samples, and gives how many there are to a second."""

    def __init__(self, smooth_factor: float | None = None) -> None:
        self._weight = 0.4 if smooth_factor is None else smooth_factor
        self._start = self._last = time.perf_counter()
        self._total = self._recent = 0.0
        self._rate: float | None = None

    def add(self, count: float) -> None:
        self._total += count
        self._recent += count

    def rate(self) -> float:
        """Return the rate since the last call, mixed with what that call returned."""
        now = time.perf_counter()
        recent = self._recent / (now - self._last)
        earlier = recent if self._rate is None else self._rate
        self._rate = self._weight * earlier + (1 - self._weight) * recent
        self._recent, self._last = 0, now
        return self._rate

    def global_rate(self) -> float:
        return self._total / (time.perf_counter() - self._start)
