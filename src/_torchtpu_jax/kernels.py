"""The functions that the table in internal/target/tpu/pallas.go names.

Go has chosen the calls that they get. Each takes arrays and then its options by name.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm, tgmm


def splash_forward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    scale: jax.Array,
    hidden: jax.Array | None = None,
    *,
    is_causal: bool,
    gives_log_sums: bool = True,
) -> Any:
    """No query sees the keys for which `hidden` is one."""
    kind = splash.CausalMask if is_causal else splash.FullMask
    mask = splash.MultiHeadMask([kind((q.shape[2], k.shape[2]))] * q.shape[1])
    attend = splash.make_splash_mha(
        mask, head_shards=1, q_seq_shards=1, save_residuals=gives_log_sums
    )
    ids = None if hidden is None else splash.SegmentIds(jnp.zeros(q.shape[2], jnp.int32), hidden)
    return jax.vmap(attend, (0, 0, 0, None))((q * scale).astype(q.dtype), k, v, ids)


def splash_backward(
    grad: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, *rest: jax.Array, is_causal: bool
) -> Any:
    """JAX offers the backward kernels only through `vjp`, which runs the forward one again."""

    def attend(*inputs: jax.Array) -> Any:
        return splash_forward(*inputs, *rest, is_causal=is_causal, gives_log_sums=False)

    return jax.vjp(attend, q, k, v)[1](grad)


def megablox_matmul(
    rows: jax.Array, matrices: jax.Array, sizes: jax.Array, *, is_transposed: bool
) -> jax.Array:
    # Megablox leaves the rows of no group undefined.
    is_grouped = jnp.arange(rows.shape[0])[:, None] < sizes.sum()
    return jnp.where(is_grouped, gmm(rows, matrices, sizes, transpose_rhs=is_transposed), 0)


def megablox_sums(left: jax.Array, right: jax.Array, sizes: jax.Array) -> Any:
    return tgmm(left.T, right, sizes)
