"""Copies OpInfo samples to a device, with their strides, offsets and shared storages."""

from typing import Any, TypeVar

import torch
from torch.testing._internal.opinfo.core import OpInfo, SampleInput
from torch.utils._pytree import tree_leaves, tree_map

# PyTorch requires these ops' further arguments to be on the CPU, whatever the input's device.
ARGUMENTS_ON_THE_HOST = {"tensor_split"}
# A check that tries one call of each kind tries at most this many for an entry.
KINDS = 8

Item = TypeVar("Item")


def spread(items: list[Item], count: int | None) -> list[Item]:
    """Pick at most `count` items, evenly."""
    if count is None or len(items) <= count:
        return items
    return [items[(2 * i + 1) * len(items) // (2 * count)] for i in range(count)]


def kind_of(value: object) -> object:
    """Calls of one kind reach the same overload, with the same flags."""
    if isinstance(value, torch.Tensor):
        return "tensor", value.numel() == 0
    if isinstance(value, list | tuple):
        return tuple(dict.fromkeys(map(kind_of, value)))
    if isinstance(value, dict):
        return tuple((name, kind_of(item)) for name, item in value.items())
    return value if isinstance(value, bool) else type(value)


def of_each_kind(samples: list[tuple[int, SampleInput]]) -> list[tuple[int, SampleInput]]:
    kinds: dict[object, tuple[int, SampleInput]] = {}
    for index, sample in sorted(samples, key=lambda pair: pair[1].broadcasts_input):
        kind = tuple(map(kind_of, (sample.input, *sample.args, sample.kwargs)))
        kinds.setdefault(kind, (index, sample))
    return spread(list(kinds.values()), KINDS)


def tensors_in(value: object) -> list[torch.Tensor]:
    if isinstance(value, SampleInput):
        value = (value.input, value.args, value.kwargs)
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def copied_to(sample: SampleInput, device: str, op: OpInfo) -> SampleInput:
    """Return a copy of an op's CPU sample that shares nothing with it."""
    storages = {}

    def copy_tensor(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout != torch.strided:
            return tensor.to(device, copy=True)
        storage = tensor.untyped_storage()
        key = (storage._cdata, tensor.dtype)
        if key not in storages:
            whole = torch.empty(0, dtype=tensor.dtype).set_(storage)
            if whole.numel() == tensor.numel():
                whole = whole.view(tensor.shape)
            storages[key] = whole.to(device, copy=True)
        copy = storages[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        copy = copy.conj() if tensor.is_conj() else copy
        return torch._neg_view(copy) if tensor.is_neg() else copy

    def copy(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return copy_tensor(value.detach()).detach().requires_grad_(value.requires_grad)
        return value

    def is_moved(arg: object) -> bool:
        return bool(tensors_in(arg)) and op.name not in ARGUMENTS_ON_THE_HOST

    kwargs = tree_map(copy, sample.kwargs)
    if "device" in kwargs:
        kwargs["device"] = device
    return SampleInput(
        tree_map(copy, sample.input),
        args=tuple(tree_map(copy, arg) if is_moved(arg) else arg for arg in sample.args),
        kwargs=kwargs,
        output_process_fn_grad=sample.output_process_fn_grad,
    )
