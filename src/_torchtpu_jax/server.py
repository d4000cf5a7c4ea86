"""The process that exports kernels for internal/jax. Each request and reply is a line of JSON."""

import functools
import json
import os
import sys
from typing import Any

import jax
import jax.numpy as jnp

from _torchtpu_jax import kernels
from _torchtpu_jax.export import module_of, on_chip


def _export(
    function: str,
    platform: str,
    chip: dict[str, Any],
    keeps_float32: bool,
    arguments: list[dict[str, Any]],
    options: dict[str, Any] | None,
) -> str:
    arrays = [
        jax.ShapeDtypeStruct(each["sizes"] or (), jnp.dtype(each["dtype"])) for each in arguments
    ]
    with on_chip(**chip), jax.default_matmul_precision("highest" if keeps_float32 else "default"):
        bound = functools.partial(getattr(kernels, function), **options or {})
        return str(module_of(bound, arrays, platform))


def serve() -> None:
    """Answer until the parent closes its end, which it does by exiting."""
    # JAX starts a backend even to export, and would take the chip that is the parent's.
    jax.config.update("jax_platforms", "cpu")
    # The environment may ask for 64-bit defaults, which Pallas on a TPU does not have.
    jax.config.update("jax_enable_x64", False)
    # What a library prints must not be taken for a reply.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        try:
            reply = {"module": _export(**json.loads(line))}
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(reply), file=replies, flush=True)
