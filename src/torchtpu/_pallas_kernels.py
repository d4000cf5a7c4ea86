"""JAX's splash attention and megablox, in the place of our kernels, for TORCH_TPU_KERNELS=pallas.

This module imports JAX. A call that those kernels do not take keeps ours.
"""

from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm, tgmm
from torch import Tensor

from torchtpu._libraries import lasting_library
from torchtpu.tpu.pallas import JaxOp

_SPLASH = "torchtpu::splash_attention"
_MEGABLOX = "torchtpu::megablox"
# Both kernels work on blocks of this many rows.
_BLOCK = 128
_DTYPES = (torch.float32, torch.bfloat16)
_library = lasting_library("aten", "IMPL")


def _splash(q: jax.Array, k: jax.Array, v: jax.Array, is_causal: bool, scale: float) -> jax.Array:
    kind = splash.CausalMask if is_causal else splash.FullMask
    mask = splash.MultiHeadMask([kind((q.shape[2], k.shape[2]))] * q.shape[1])
    attend = splash.make_splash_mha(mask, head_shards=1, q_seq_shards=1)
    return jax.vmap(attend)(q * scale, k, v)  # type: ignore[no-any-return]


def _by_groups(rows: jax.Array, other: jax.Array, ends: jax.Array) -> jax.Array:
    sizes, dtype = jnp.diff(ends, prepend=0), rows.dtype
    if other.ndim == 2:
        return tgmm(rows, other, sizes, dtype)  # type: ignore[no-any-return]
    # Megablox leaves the rows of no group undefined.
    is_grouped = jnp.arange(rows.shape[0])[:, None] < ends[-1]
    return jnp.where(is_grouped, gmm(rows, other, sizes, dtype), 0)


def register() -> None:
    attention = torch.ops.aten.scaled_dot_product_attention.default
    our_grouped_mm = torch.library.get_kernel("aten::_grouped_mm", "PrivateUse1")
    # These stand in for PyTorch's ops, and JAX's default would give float32 one bfloat16 pass.
    attend = JaxOp(_SPLASH, _splash, keeps_float32=True).register()
    by_groups = JaxOp(_MEGABLOX, _by_groups, keeps_float32=True).register()

    def attend_or_decline(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        is_served = (
            attn_mask is None
            and dropout_p == 0
            and q.dim() == k.dim() == v.dim() == 4
            and q.dtype == k.dtype == v.dtype in _DTYPES
            and k.shape == v.shape
            and (q.size(0), q.size(3)) == (k.size(0), k.size(3))
            and (q.size(1) == k.size(1) or (enable_gqa and q.size(1) % k.size(1) == 0))
            and q.numel() * k.numel() > 0
            and q.size(2) % _BLOCK == k.size(2) % _BLOCK == 0
        )
        if is_served:
            return attend(q, k, v, is_causal, q.size(3) ** -0.5 if scale is None else scale)
        return attention.decompose(
            q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )

    def multiply_or_decline(keys: Any, x: Tensor, y: Tensor, *rest: Any) -> Any:
        ends, *options = rest or [None]
        is_served = (
            ends is not None
            and all(option is None for option in options)
            and (x.dim(), ends.dtype) == (2, torch.int32)
            and x.dtype == y.dtype in _DTYPES
            and x.size(1) == y.size(-2)
            and x.numel() * y.numel() > 0
            and x.size(3 - y.dim()) % _BLOCK == 0
        )
        return by_groups(x, y, ends) if is_served else our_grouped_mm.call_boxed(keys, x, y, *rest)

    _library.impl(attention, attend_or_decline, "AutogradPrivateUse1")
    _library.impl("_grouped_mm", multiply_or_decline, "PrivateUse1", with_keyset=True)
