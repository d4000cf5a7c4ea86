"""Has JAX export a function as StableHLO."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax._src import config
from jax.experimental.pallas import tpu as pallas_on_tpu
from jax.interpreters import mlir


@contextlib.contextmanager
def on_chip(kind: str, cores: int) -> Iterator[None]:
    """Name the TPU that Pallas is to plan for. It would otherwise ask JAX's own device, a CPU."""
    device = jax.sharding.AbstractDevice(kind, cores, "tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        yield


def module_of(function: Callable[..., Any], arguments: list[Any], platform: str) -> Any:
    """Return the MLIR module of a function, for one of JAX's platforms."""
    with (
        # Off a TPU, Pallas spells a kernel out as ordinary ops, if it is told to interpret it.
        pallas_on_tpu.force_tpu_interpret_mode(platform != "tpu"),  # type: ignore[arg-type]
        # A kernel's code would hold the paths and lines of its callers, and is part of a key.
        config.traceback_in_locations_limit(0),
        config.include_full_tracebacks_in_locations(True),
    ):
        jitted = jax.jit(functools.partial(function), keep_unused=True)
        exported = jax.export.export(jitted, platforms=[platform])(*arguments)
    if exported.ordered_effects:
        raise NotImplementedError("a JAX function with ordered effects cannot be a PyTorch op")
    # Read back, it prints with no locations either.
    return mlir.ir.Module.parse(exported.mlir_module(), mlir.make_ir_context())
