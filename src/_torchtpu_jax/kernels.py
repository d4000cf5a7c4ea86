"""The functions that internal/target/tpu calls. Each holds one Pallas kernel.

Go has chosen the tiles, and made the tables. Each function takes arrays and then options by name.
Splash's public function offers no backward pass from saved results, and no bounds that are data.
"""

import functools
from typing import Any

import jax
from jax import Array
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm, tgmm
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo


def _is_visible(end_bits: int, bounds: Any, keys: Any) -> Any:
    """A word holds a query's end. With `end_bits`, its first key lies above those."""
    if not end_bits:
        return keys < bounds
    first = jax.lax.shift_right_logical(bounds, jax.lax.full_like(bounds, end_bits))
    return (keys >= first) & (keys < (bounds & (2**end_bits - 1)))


def _tables(bounds: Any, is_visited: Array, fetched: Array) -> MaskInfo:
    return MaskInfo(fetched, None, is_visited, None, bounds)


def _common(end_bits: int, hidden: float) -> dict[str, Any]:
    mask = {"mask_function": functools.partial(_is_visible, end_bits), "mask_value": hidden}
    return mask | {"segment_ids": None, "sinks": None, "is_mqa": False}


def splash_forward(
    q: Array, k: Array, v: Array, *tables: Array, tile: list[int], **mask: Any
) -> Any:
    output, (log_sums,) = splash._splash_attention_forward(  # type: ignore[call-overload, unused-ignore]
        _tables(*tables),
        q,
        k,
        v,
        block_sizes=splash.BlockSizes(tile[0], tile[1], tile[2]),
        residual_checkpoint_name=None,
        save_residuals=True,
        **_common(**mask),
    )
    return output, log_sums


def _backward(arrays: tuple[Array, ...], tile: list[int], **mask: Any) -> dict[str, Any]:
    named = dict(
        zip(("q", "k", "v", "logsumexp", "do", "di"), arrays[:3] + arrays[6:], strict=True)
    )
    layouts = {f"{name}_layout": splash.QKVLayout.HEAD_DIM_MINOR for name in "qkv"}
    others = {"bq": tile[0], "bkv": tile[1], "attn_logits_soft_cap": None, "interpret": False}
    return {"mask_info": _tables(*arrays[3:6]), **named, **layouts, **others, **_common(**mask)}


def splash_backward(*arrays: Array, tile: list[int], is_fused: bool = True, **mask: Any) -> Any:
    return splash._splash_attention_bwd_dkv(
        **_backward(arrays, tile, **mask), bkv_compute=tile[2], use_fused_bwd_kernel=is_fused
    )


def splash_to_keys(*arrays: Array, **options: Any) -> Any:
    return splash_backward(*arrays, is_fused=False, **options)[1:]


def splash_to_query(*arrays: Array, **options: Any) -> Any:
    return splash._splash_attention_bwd_dq(**_backward(arrays, **options))


def megablox_matmul(
    rows: Array, matrices: Array, sizes: Array, *, tile: list[int], is_transposed: bool
) -> Any:
    return gmm(rows, matrices, sizes, tiling=tuple(tile), transpose_rhs=is_transposed)


def megablox_sums(left: Array, right: Array, sizes: Array, *, tile: list[int]) -> Any:
    return tgmm(left.T, right, sizes, tiling=tuple(tile))


def ragged_paged(
    query: Array, pages: Array, *tables: Array, soft_cap: float | None = None, **options: int
) -> Any:
    """Go has applied the scales. The kernel widens pages of 8 bits only if it is given some."""
    scale = 1.0 if pages.dtype.itemsize == 1 else None
    return ragged_paged_attention(
        query, pages, *tables, soft_cap=soft_cap, k_scale=scale, v_scale=scale, **options
    )
