"""Makes `nn.DataParallel` work on `tpu`, and leaves a model on the CPU there."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchtpu._patching import patch

_Function = Callable[..., Any]


def apply() -> None:
    _follow_the_model.apply()
    _copy_between_devices.apply()


def _is_ours() -> bool:
    """DataParallel prefers CUDA, where there is a GPU."""
    return bool(torch._utils._get_available_device_type() == "tpu")


def _is_on_tpu(module: nn.Module) -> bool:
    tensors = itertools.chain(module.parameters(), module.buffers())
    return any(tensor.device.type == "tpu" for tensor in tensors)


@patch(
    "torch.nn:DataParallel.__init__",
    "torch.nn:DataParallel.forward",
    otherwise="DataParallel moves a model from the CPU to tpu",
)
def _follow_the_model(initialise: _Function, forward: _Function) -> tuple[_Function, ...]:
    """PyTorch would take any model to the accelerator. Here its devices wait until it is moved."""

    @functools.wraps(initialise)
    def initialise_where_it_is(
        self: Any, module: Any, device_ids: Any = None, output_device: Any = None, dim: int = 0
    ) -> None:
        if device_ids is not None or not _is_ours() or _is_on_tpu(module):
            initialise(self, module, device_ids, output_device, dim)
            return
        nn.Module.__init__(self)
        self.module, self.device_ids, self.output_device, self.dim = module, [], output_device, dim

    @functools.wraps(forward)
    def forward_where_it_is(self: Any, *inputs: Any, **named: Any) -> Any:
        if not self.device_ids and _is_ours() and _is_on_tpu(self.module):
            moved = nn.DataParallel(self.module, None, self.output_device, self.dim)
            for name in ("device_ids", "output_device", "src_device_obj"):
                setattr(self, name, getattr(moved, name))
        return forward(self, *inputs, **named)

    return initialise_where_it_is, forward_where_it_is


def _placed(tensor: Tensor, index: int | str) -> Tensor:
    """PyTorch's callers expect complex numbers as pairs of floats, and name the CPU by -1."""
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.to("cpu" if index in (-1, "cpu") else f"tpu:{index}")


def _scatter(
    tensor: Tensor, devices: Sequence[int], sizes: list[int] | None, dim: int, _streams: object
) -> tuple[Tensor, ...]:
    chunks = tensor.split_with_sizes(sizes, dim) if sizes else tensor.chunk(len(devices), dim)
    return tuple(map(_placed, chunks, devices))


def _gather(tensors: Sequence[Tensor], dim: int, destination: int | str) -> Tensor:
    return torch.cat([_placed(tensor, destination) for tensor in tensors], dim % tensors[0].dim())


def _broadcast(tensors: Sequence[Tensor], devices: Sequence[int]) -> list[list[Tensor]]:
    return [[_placed(tensor, index) for tensor in tensors] for index in devices]


@patch(
    *(f"torch.nn.parallel.comm:{name}" for name in ("scatter", "gather", "broadcast_coalesced")),
    otherwise="DataParallel raises on tpu",
)
def _copy_between_devices(*originals: _Function) -> list[_Function]:
    """These three are written in C++, for CUDA alone."""

    def choosing(original: _Function, ours: _Function) -> _Function:
        @functools.wraps(original)
        def copy(*arguments: Any, **named: Any) -> Any:
            return (ours if _is_ours() else original)(*arguments, **named)

        return copy

    copies: list[_Function] = [_scatter, _gather, _broadcast]
    return list(map(choosing, originals, copies))
