"""Has JAX export a function as StableHLO."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.pallas import tpu as pallas_on_tpu
from jax.interpreters import mlir


def module_of(function: Callable[..., Any], arguments: list[Any], platform: str) -> Any:
    """Return the MLIR module of a function, for one of JAX's platforms."""
    # Off a TPU, Pallas spells a kernel out as ordinary ops, if it is told to interpret it.
    with pallas_on_tpu.force_tpu_interpret_mode(platform != "tpu"):  # type: ignore[arg-type]
        jitted = jax.jit(functools.partial(function), keep_unused=True)
        exported = jax.export.export(jitted, platforms=[platform])(*arguments)
    if exported.ordered_effects:
        raise NotImplementedError("a JAX function with ordered effects cannot be a PyTorch op")
    # Read back, it prints with no locations. Those name the script's path and lines.
    return mlir.ir.Module.parse(exported.mlir_module(), mlir.make_ir_context())
