"""Gives the names in `torch.cuda` the values that they have in `torch.tpu`."""

import inspect
import sys
import types
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from _torchtpu_chips import count_gpus
from torchtpu import _aliases, _sites
from torchtpu._patching import patch, rebind

_Function = Callable[..., Any]

# These describe the build of PyTorch, or do no work on a device.
_LEFT_ALONE = ("check_error", "get_allocator_backend", "get_arch_list", "get_gencode_flags")


def apply() -> None:
    # This keeps PyTorch's own count, so the real GPUs can still be told from our devices.
    count_gpus()
    ours = torch.get_device_module("tpu")
    for name in torch.cuda.__all__:
        original = getattr(torch.cuda, name)
        if not callable(original) or name in _LEFT_ALONE:
            continue
        if served := getattr(ours, name.replace("CUDA", "TPU"), None):
            rebind(original, served, name, "torch.cuda")
        elif inspect.isfunction(original):
            rebind(original, _refusing(name), name, "torch.cuda")
    for name in ("_record_memory_history", "_dump_snapshot"):
        setattr(torch.cuda.memory, name, _refusing(f"memory.{name}"))
    for name in ours.nvtx.__all__:
        setattr(torch.cuda.nvtx, name, getattr(ours.nvtx, name))
    # This class computes such attributes as `default_generators`.
    torch.cuda.__class__ = type(ours)
    _start_no_driver.require()
    _move_to_tpu.require()
    _convert_on_tpu.apply()
    _signal_no_profiler.apply()
    _make_generators_on_tpu.apply()
    _tell_pytorch_the_true_device.apply()
    _tell_the_script_of_cuda.apply()


def _refusing(name: str) -> _Function:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise NotImplementedError(
            f"torch.cuda.{name} has no counterpart on tpu, which stands in for CUDA in this "
            "process: leave the call out."
        )

    return refuse


@patch("torch.cuda:_lazy_init", otherwise="scripts for CUDA cannot run on tpu")
def _start_no_driver(_start: object) -> _Function:
    """PyTorch calls this before it makes a tensor on CUDA."""
    return lambda: None


@patch("torch:Tensor.cuda", otherwise="scripts for CUDA cannot run on tpu")
def _move_to_tpu(_move: object) -> _Function:
    """PyTorch takes a bare index for the accelerator's, and then finds that this is not CUDA."""

    def cuda(
        self: torch.Tensor,
        device: Any = None,
        non_blocking: bool = False,
        memory_format: torch.memory_format = torch.preserve_format,
    ) -> torch.Tensor:
        place = torch.device("tpu" if device is None else _aliases.renamed(device))
        if place.type != "tpu":
            raise RuntimeError(f"Invalid device {place}, must be cuda device")
        return self.to(place, non_blocking=non_blocking, memory_format=memory_format)

    return cuda


@patch("torch:Tensor.type", otherwise='Tensor.type("torch.cuda.FloatTensor") raises')
def _convert_on_tpu(convert: _Function) -> _Function:
    """PyTorch starts CUDA's driver to look such a name up."""

    def type(self: torch.Tensor, dtype: Any = None, *rest: Any, **named: Any) -> Any:
        if isinstance(dtype, str):
            dtype = dtype.replace("torch.cuda.", "torch.tpu.")
        return convert(self) if dtype is None else convert(self, dtype, *rest, **named)

    return type


@patch(
    "torch.cuda:cudart",
    "torch.cuda.profiler:start",
    "torch.cuda.profiler:stop",
    otherwise="a script for CUDA cannot mark a range for Nsight",
)
def _signal_no_profiler(*_originals: object) -> tuple[_Function, ...]:
    """These calls do nothing on CUDA either, unless NVIDIA's profiler has started the process."""
    runtime = types.SimpleNamespace(cudaProfilerStart=lambda: 0, cudaProfilerStop=lambda: 0)
    return lambda: runtime, lambda: None, lambda: None


@patch("torch:Generator", otherwise='torch.Generator("cuda") raises')
def _make_generators_on_tpu(original: Any) -> type:
    """A generator is made by hooks of its device that cannot be replaced."""

    class GeneratorType(type(original)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original)

    def make(cls: type, device: Any = "cpu") -> Any:
        return original.__new__(original if cls is generator else cls, _aliases.renamed(device))

    generator: type = GeneratorType(
        "Generator", (original,), {"__new__": make, "__module__": "torch"}
    )
    return generator


@patch(
    "torch._utils:_get_available_device_type",
    otherwise="DataParallel and sharded checkpoints raise in a script for CUDA",
)
def _tell_pytorch_the_true_device(original: _Function) -> _Function:
    """PyTorch's callers compare this with the devices of tensors."""

    def get_available_device_type() -> str:
        return "tpu"

    rebind(original, get_available_device_type, original.__name__, "torch")
    return get_available_device_type


@patch(
    "torch.accelerator:current_accelerator",
    otherwise="a script that asks whether its accelerator is CUDA is told that it is not",
)
def _tell_the_script_of_cuda(current: _Function) -> _Function:
    """PyTorch and the libraries compare this with the devices of tensors, so they get the truth."""

    def current_accelerator(check_available: bool = False) -> Any:
        # Dynamo cannot trace a look at the caller.
        if torch.compiler.is_compiling() or not _sites.is_users(
            sys._getframe(1).f_code.co_filename
        ):
            return current(check_available)
        return torch.device("cuda")

    return current_accelerator
