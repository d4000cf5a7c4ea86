"""Has JAX export a function as StableHLO, and calls that on tensors. This module imports JAX."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax._src.config import trace_context
from jax.interpreters import mlir
from torch import Tensor

from _torchtpu_jax.export import module_of, on_chip
from torchtpu._functions import number_for
from torchtpu._messages import Exported
from torchtpu._runtime import aim, choose_backend, command, describe

# It takes arrays, and returns a list of them. Two that compare equal compute the same.
Function = Callable[..., list[Any]]
Layout = tuple[tuple[int, ...], torch.dtype]
_WIDE = {torch.int64, torch.uint64, torch.float64, torch.complex128}

# JAX starts a backend even to export, and would take the chip that is ours.
if not choose_backend()["is_on_host"]:
    jax.config.update("jax_platforms", "cpu")


def torch_dtype(dtype: Any) -> torch.dtype:
    found = getattr(torch, jnp.dtype(dtype).name, None)
    if not isinstance(found, torch.dtype):
        raise TypeError(f"PyTorch has no dtype for JAX's {dtype}")
    return found


def abstract(layout: Layout) -> jax.ShapeDtypeStruct:
    sizes, dtype = layout
    return jax.ShapeDtypeStruct(sizes, jnp.dtype(str(dtype).removeprefix("torch.")))


@dataclass(frozen=True)
class Signature:
    """All that an export is made from, and so all that it can depend on."""

    name: str
    function: Function
    layouts: tuple[Layout, ...]
    donated: tuple[int, ...]
    configuration: Hashable
    """JAX's settings, in the form in which `jax.jit` is keyed by them."""

    @staticmethod
    def of(
        name: str, function: Function, layouts: list[Layout], donated: tuple[int, ...] = ()
    ) -> "Signature":
        return Signature(name, function, tuple(layouts), donated, trace_context())

    @contextlib.contextmanager
    def tracing(self) -> Iterator[list[jax.ShapeDtypeStruct]]:
        """Give the arguments, and keep JAX from taking them for narrower ones than they are."""
        dtypes = {dtype for _, dtype in self.layouts}
        with contextlib.ExitStack() as settings:
            settings.enter_context(on_chip(**aim.chip()))
            if dtypes & _WIDE:
                settings.enter_context(jax.enable_x64(True))
            yield list(map(abstract, self.layouts))


def run(
    name: str, function: Function, tensors: list[Tensor], donated: tuple[int, ...], *, is_fake: bool
) -> list[Tensor]:
    """Call a function on tensors. For fake ones, only the sizes and dtypes are worked out."""
    layouts = [(tuple(map(int, tensor.shape)), tensor.dtype) for tensor in tensors]
    signature = Signature.of(name, function, layouts, donated)
    if not is_fake:
        return _export_of(signature)(tensors)
    with signature.tracing() as arguments:
        results = jax.eval_shape(functools.partial(function), *arguments)
    return [tensors[0].new_empty(each.shape, dtype=torch_dtype(each.dtype)) for each in results]


class _Export:
    """A function for one signature."""

    def __init__(self, signature: Signature) -> None:
        function, platform = signature.function, describe()["platform"]
        with signature.tracing() as arguments:
            module = module_of(function, arguments, platform)
            try:
                for_tpu = module if platform == "tpu" else module_of(function, arguments, "tpu")
            except Exception as error:
                message = f"{signature.name} runs here, but would not on a TPU: {error}"
                warnings.warn(message, stacklevel=2)
                for_tpu = ""
        main: Any = mlir.ir.SymbolTable(module.operation)["main"]
        exported: Exported = {
            "module": str(module),
            "for_tpu": str(for_tpu),
            "dtypes": [str(result.element_type) for result in main.type.results],
            "sizes": [result.shape for result in main.type.results],
            "donated": list(signature.donated),
        }
        self.number = number_for(self)
        command("add_exported", number=self.number, exported=exported)

    def __call__(self, tensors: list[Tensor]) -> list[Tensor]:
        return list(torch.ops.torchtpu.exported(tensors, self.number))


# Each export needs an executable of its own, and the core keeps 512 of those.
_export_of = functools.lru_cache(512)(_Export)


@dataclass(frozen=True)
class Gradient:
    """The function from `count` arguments, and then the gradients of the results that are floats,
    to the gradients of the wanted arguments."""

    function: Function
    count: int
    wanted: tuple[int, ...]

    def __call__(self, *arrays: Any) -> list[Any]:
        given, grads = arrays[: self.count], arrays[self.count :]

        def of_wanted(*varied: Any) -> list[Any]:
            arguments = dict(enumerate(given)) | dict(zip(self.wanted, varied, strict=True))
            results = self.function(*arguments.values())
            return [result for result in results if jnp.issubdtype(result.dtype, jnp.inexact)]

        _, pull_back = jax.vjp(of_wanted, *(given[place] for place in self.wanted))
        # For complex numbers, PyTorch's gradient is the conjugate of JAX's.
        return [each.conj() for each in pull_back([each.conj() for each in grads])]
