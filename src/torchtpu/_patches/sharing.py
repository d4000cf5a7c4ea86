"""Lets tensors leave for another library or another process.

PyTorch's own ways read memory at `data_ptr()`, which on `tpu` points nowhere.
"""

import functools
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils.dlpack import DLDeviceType

from torchtpu._patching import patch

_Function = Callable[..., Any]


def apply() -> None:
    _export_through_dlpack.apply()
    _import_own_tensors_in_place.apply()
    _work_on_bytes_on_the_host.apply()
    _send_storages_as_copies.apply()
    _refuse_to_share_memory.apply()


@patch("torch:Tensor.__dlpack__", "torch:Tensor.__dlpack_device__", otherwise="DLPack raises")
def _export_through_dlpack(export: _Function, find_device: _Function) -> tuple[_Function, ...]:
    """DLPack has no type of device for a TPU, so other libraries get memory on the host."""

    @functools.wraps(export)
    def export_from_the_host(tensor: Tensor, **options: Any) -> Any:
        # PyTorch refuses these with its own message.
        is_refused = tensor.requires_grad or tensor.is_conj() or tensor.layout != torch.strided
        if tensor.device.type != "tpu" or is_refused:
            return export(tensor, **options)
        alias = None if tensor.is_neg() else torch.ops.torchtpu.host_alias(tensor)
        if alias is None and options.get("copy") is False and tensor.numel():
            raise BufferError("the host cannot reach this tensor on tpu, so DLPack needs a copy")
        return export(tensor.cpu().resolve_neg() if alias is None else alias, **options)

    @functools.wraps(find_device)
    def find_the_host(tensor: Tensor) -> Any:
        return (DLDeviceType.kDLCPU, 0) if tensor.device.type == "tpu" else find_device(tensor)

    return export_from_the_host, find_the_host


@patch(
    "torch:from_dlpack",
    "torch.utils.dlpack:from_dlpack",
    otherwise="from_dlpack moves a tensor from tpu to the CPU",
)
def _import_own_tensors_in_place(convert: _Function, _same: object) -> tuple[_Function, ...]:
    """As on CUDA, PyTorch's own tensors come back on their device, and on the same memory."""

    @functools.wraps(convert)
    def from_dlpack(ext_tensor: Any, *, device: Any = None, copy: bool | None = None) -> Any:
        is_ours = isinstance(ext_tensor, Tensor) and ext_tensor.device.type == "tpu"
        if is_ours and not ext_tensor.requires_grad:
            moved = ext_tensor.to(device or ext_tensor.device, copy=bool(copy))
            if copy is not False or moved is ext_tensor:
                return moved.detach()
        options = {"device": device, "copy": copy}
        return convert(ext_tensor, **{k: v for k, v in options.items() if v is not None})

    return from_dlpack, from_dlpack


@patch("torch:UntypedStorage._byteswap", otherwise="a storage's byteswap crashes")
def _work_on_bytes_on_the_host(swap: _Function) -> _Function:
    def swap_on_the_host(storage: UntypedStorage, width: int) -> None:
        if storage.device.type != "tpu":
            swap(storage, width)
        else:
            swap(copy := storage.cpu(), width)
            storage.copy_(copy)

    return swap_on_the_host


def _restore(storage: UntypedStorage, device: torch.device) -> Any:
    return storage.to(device=device)


@patch(
    "torch.multiprocessing.reductions:reduce_storage",
    otherwise="a tensor cannot be put on a multiprocessing queue",
)
def _send_storages_as_copies(reduce: _Function) -> _Function:
    """Processes cannot share a device's memory, so the receiver uploads a copy to its own."""

    @functools.wraps(reduce)
    def reduce_by_way_of_the_host(storage: UntypedStorage) -> Any:
        if storage.device.type != "tpu":
            return reduce(storage)
        return _restore, (storage.cpu(), storage.device)

    ForkingPickler.register(UntypedStorage, reduce_by_way_of_the_host)
    return reduce_by_way_of_the_host


@patch(
    "torch:UntypedStorage.share_memory_",
    "torch:UntypedStorage.is_shared",
    otherwise="share_memory_() on tpu shares nothing, and does not say so",
)
def _refuse_to_share_memory(share: _Function, is_shared: _Function) -> tuple[_Function, ...]:
    """PyTorch takes it for granted that other processes can map a device's memory, as on CUDA."""

    @functools.wraps(share)
    def share_unless_on_tpu(storage: UntypedStorage, *rest: Any, **named: Any) -> Any:
        if storage.device.type == "tpu":
            raise RuntimeError(
                "share_memory_() is not possible on tpu: another process would get a copy, and "
                "neither would see the other's changes. Share a tensor on the CPU, or train with "
                "torch.distributed. To send a copy, leave this call out."
            )
        return share(storage, *rest, **named)

    def is_shared_off_tpu(storage: UntypedStorage) -> Any:
        return storage.device.type != "tpu" and is_shared(storage)

    return share_unless_on_tpu, is_shared_off_tpu
