"""Renames the device for the parts of PyTorch that keep it, or compare it with a tensor's."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torchtpu import _aliases
from torchtpu._aliases import renamed
from torchtpu._patching import Patch, patch, rebind

_Function = Callable[..., Any]


def apply() -> None:
    for each in _RENAMING:
        each.apply_when_imported()
    _share_one_autocast.require()
    _fake_tensors_on_tpu.apply()


def _renaming_arguments(original: _Function) -> _Function:
    @functools.wraps(original)
    def call(*arguments: Any, **named: Any) -> Any:
        return original(*map(renamed, arguments), **{k: renamed(v) for k, v in named.items()})

    rebind(original, call, original.__name__, "torch")
    return call


def _renaming(target: str, otherwise: str) -> Patch:
    return patch(target, otherwise=f"in a script for CUDA, {otherwise}")(_renaming_arguments)


_RENAMING = [
    _renaming("torch.accelerator._utils:_get_device_index", "torch.accelerator refuses its device"),
    _renaming("torch.amp.autocast_mode:_cast", "custom_fwd casts no inputs"),
    _renaming("torch.amp.grad_scaler:GradScaler.__init__", "GradScaler refuses a new scale"),
    _renaming("torch.autograd.profiler:profile.__init__", "the profiler looks for a GPU"),
    _renaming("torch.distributed.device_mesh:DeviceMesh.__init__", "DTensors refuse their mesh"),
    _renaming(
        "torch.distributed.fsdp._init_utils:_get_device_from_device_id",
        "FullyShardedDataParallel refuses its device_id",
    ),
    _renaming(
        "torch.distributed.pipelining.stage:_PipelineStageBase.__init__",
        "a pipeline's stages refuse their device",
    ),
    _renaming("torch.storage:_to", "a storage cannot be moved to the device"),
]


@patch(
    "torch:set_autocast_enabled",
    "torch:set_autocast_dtype",
    otherwise="scripts for CUDA cannot run on tpu, since autocast would cast nothing",
)
def _share_one_autocast(*setters: _Function) -> list[_Function]:
    """Each type of device has its own settings. Those of `tpu` act, and the others are read.

    The getters stay as they are, since Dynamo and TorchScript know them.
    """

    def setting_all(set_one: _Function) -> _Function:
        def set_all(*arguments: Any) -> None:
            # A call that names no device is for CUDA.
            device, value = ("cuda", *arguments)[-2:]
            is_ours = renamed(device) == "tpu"
            for each in ["tpu", *_aliases.device_types] if is_ours else [device]:
                set_one(each, value)

        return set_all

    return list(map(setting_all, setters))


@patch(
    "torch._subclasses.fake_tensor:FakeTensorMode.dispatch",
    otherwise='compiled code cannot name the device "cuda"',
)
def _fake_tensors_on_tpu(dispatch: _Function) -> _Function:
    """A fake tensor's op is answered before the shim can rename its device."""

    def resolved(value: Any) -> Any:
        if isinstance(value, torch.device) and value.type in _aliases.device_types:
            return torch.device("tpu", torch.get_device_module("tpu").device(value).idx)
        return value

    def dispatch_on_tpu(mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = {name: resolved(value) for name, value in (kwargs or {}).items()}
        return dispatch(mode, op, types, tuple(map(resolved, args)), named)

    return dispatch_on_tpu
