"""Refuses, by its name, each kernel that was written for a GPU.

Such a kernel would take the address of one of our tensors for memory on a GPU.
"""

import functools
import inspect
import mmap
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_any_only

from torchtpu._patching import patch, rebind

_Function = Callable[..., Any]

# An ELF file ends with the names and the headers of its sections, which take far less than this.
_TAIL_BYTES = 1 << 20


def apply() -> None:
    _deny_triton.apply_when_imported()
    _refuse_triton.apply_when_imported()
    _refuse_kernels_from_the_hub.apply_when_imported()
    _refuse_to_build_extensions.apply_when_imported()
    _refuse_built_extensions.apply()


def _refuse(kernel: str) -> NoReturn:
    raise NotImplementedError(
        f"{kernel} needs a GPU, and tpu stands in for CUDA in this process. Take the library's "
        "plain PyTorch path, which XLA fuses, or write the kernel in Pallas with torch.tpu.pallas."
    )


@patch(
    "torch.utils._triton:has_triton",
    otherwise="in a script for CUDA, torch.compile raises for a graph on the CPU",
)
def _deny_triton(original: _Function) -> _Function:
    """PyTorch and its libraries ask this before they choose a Triton kernel, or load its driver."""

    def has_triton(**_where: object) -> bool:
        return False

    rebind(original, has_triton, "has_triton", "torch")
    return has_triton


@patch(
    "triton:JITFunction.run",
    "triton.runtime:Autotuner.run",
    only_with="triton",
    otherwise="a Triton kernel fails with a message about the GPU's driver",
)
def _refuse_triton(*runs: _Function) -> list[_Function]:
    def run(kernel: Any, *_: object, **__: object) -> NoReturn:
        while not inspect.isfunction(kernel):
            kernel = kernel.fn
        _refuse(f"The Triton kernel {kernel.__module__}.{kernel.__qualname__}")

    return [run] * len(runs)


@patch(
    "kernels:get_kernel",
    only_with="kernels",
    otherwise="a kernel from the Hub is downloaded, and fails only when it is called",
)
def _refuse_kernels_from_the_hub(_get_kernel: object) -> _Function:
    """Scripts try this once CUDA seems present, and take PyTorch's own ops if it fails."""
    return lambda repo_id, *_, **__: _refuse(f"The kernel {repo_id}")


@patch(
    "torch.utils.cpp_extension:load",
    "torch.utils.cpp_extension:load_inline",
    otherwise="a CUDA extension fails with a message about its compiler",
)
def _refuse_to_build_extensions(*loaders: _Function) -> list[_Function]:
    def refusing(load: _Function) -> _Function:
        @functools.wraps(load)
        def load_unless_for_cuda(*arguments: Any, **named: Any) -> Any:
            given = inspect.signature(load).bind(*arguments, **named).arguments
            files = given.get("sources", [])
            suffixes = {
                Path(file).suffix for file in ([files] if isinstance(files, str) else files)
            }
            if given.get("with_cuda") or given.get("cuda_sources") or suffixes & {".cu", ".cuh"}:
                _refuse(f"The CUDA extension {given['name']}")
            return load(*arguments, **named)

        return load_unless_for_cuda

    return list(map(refusing, loaders))


def _has_cuda_kernels(path: str) -> bool:
    with Path(path).open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        return data.find(b".nv_fatbin\0", max(0, len(data) - _TAIL_BYTES)) >= 0


def _guarded(function: _Function, name: str) -> _Function:
    @functools.wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        if tree_any_only(torch.Tensor, lambda x: x.device.type == "tpu", (arguments, named)):
            _refuse(f"The CUDA extension {name}")
        return function(*arguments, **named)

    return call


@patch(
    "importlib.machinery:ExtensionFileLoader.exec_module",
    otherwise="a CUDA extension that is given a tensor may end the process",
)
def _refuse_built_extensions(initialise: _Function) -> _Function:
    """The import succeeds, since a library may load an extension that the script never calls."""

    def exec_module(loader: Any, module: ModuleType) -> None:
        initialise(loader, module)
        if _has_cuda_kernels(loader.path):
            for name, function in inspect.getmembers(module, inspect.isbuiltin):
                setattr(module, name, _guarded(function, f"{module.__name__}.{name}"))

    return exec_module
