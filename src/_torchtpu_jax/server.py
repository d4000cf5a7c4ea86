"""The process that exports kernels for internal/jax. Each request and reply is a line of JSON."""

import functools
import json
import os
import sys
from typing import Any

import jax
import jax.numpy as jnp

from _torchtpu_jax import kernels
from _torchtpu_jax.export import module_of


def _export(
    function: str, platform: str, arguments: list[dict[str, Any]], options: dict[str, Any] | None
) -> str:
    arrays = [
        jax.ShapeDtypeStruct(each["sizes"] or (), jnp.dtype(each["dtype"]))  # type: ignore[no-untyped-call]
        for each in arguments
    ]
    # These stand in for PyTorch's ops, and JAX's default would give float32 one bfloat16 pass.
    with jax.default_matmul_precision("highest" if arrays[0].dtype == jnp.float32 else "default"):
        bound = functools.partial(getattr(kernels, function), **options or {})
        return str(module_of(bound, arrays, platform))


def serve() -> None:
    """Answer until the parent closes its end, which it does by exiting."""
    # JAX starts a backend even to export, and would take the chip that is the parent's.
    jax.config.update("jax_platforms", "cpu")  # type: ignore[no-untyped-call]
    # The environment may ask for 64-bit defaults, which Pallas on a TPU does not have.
    jax.config.update("jax_enable_x64", False)  # type: ignore[no-untyped-call]
    # What a library prints must not be taken for a reply.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        try:
            reply = {"module": _export(**json.loads(line))}
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(reply), file=replies, flush=True)
