"""FlashAttention's functions. `deterministic` and `num_splits` only choose among its kernels."""

from typing import Any

import torch
from torch import Tensor

from torchtpu._flash import Options, Packing, attend

from .layers.rotary import apply_rotary_emb

_Window = tuple[int, int]


def _results(output: Tensor, log_sums: Tensor | None, options: Options) -> Any:
    """The probabilities are never held, and FlashAttention gives them only for its own tests."""
    return (output, log_sums, None) if options.wants_log_sums else output


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    options = Options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs
    )
    return _results(*attend(q, k, v, options), options)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *rest: Any, **named: Any) -> Any:
    return flash_attn_func(q, kv[:, :, 0], kv[:, :, 1], *rest, **named)


def flash_attn_qkvpacked_func(qkv: Tensor, *rest: Any, **named: Any) -> Any:
    return flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], *rest, **named)


def _in_use(cache: Tensor, rows: Tensor | None) -> Tensor:
    """Return a row for each sequence, given its row of a cache or its table of pages."""
    if rows is None:
        return cache
    return cache[rows].flatten(1, 2) if rows.dim() == 2 else cache[rows]


def _offsets(count: int, length: int, like: Tensor) -> Tensor:
    return torch.arange(count + 1, dtype=torch.int32, device=like.device) * length


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    options = Options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs
    )
    packing = Packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    if block_table is not None:
        k, v = _in_use(k, block_table), _in_use(v, block_table)
        keys = _offsets(k.size(0), k.size(1), k)
        packing = Packing(cu_seqlens_q, keys, max_seqlen_q, k.size(1), cu_seqlens_k.diff())
        k, v = k.flatten(0, 1), v.flatten(0, 1)
    return _results(*attend(q, k, v, options, packing), options)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *rest: Any, **named: Any) -> Any:
    return flash_attn_varlen_func(q, kv[:, 0], kv[:, 1], *rest, **named)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *rest: Any, **named: Any
) -> Any:
    return flash_attn_varlen_kvpacked_func(
        qkv[:, 0], qkv[:, 1:], cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *rest, **named
    )


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write `k` and `v` into the caches after their `cache_seqlens` tokens, and attend to all."""
    (batch, length), page = q.shape[:2], k_cache.size(1)
    rows = cache_batch_idx if block_table is None else block_table
    room = page * (1 if block_table is None else block_table.size(1))
    used = room if cache_seqlens is None else cache_seqlens
    used = q.new_full((batch,), used, dtype=torch.int32) if isinstance(used, int) else used
    sequences = torch.arange(batch, device=q.device)[:, None]
    if k is not None and v is not None:
        if rotary_cos is not None and rotary_sin is not None:
            rotation = rotary_cos, rotary_sin, rotary_interleaved
            k = apply_rotary_emb(k, *rotation, seqlen_offsets=used)
            # Queries that see every key all take the position of the first.
            is_ordered = causal or max(window_size) >= 0
            queries = q if is_ordered else q.flatten(1, 2)[:, None]
            q = apply_rotary_emb(queries, *rotation, seqlen_offsets=used).view_as(q)
        slots = used[:, None] + torch.arange(k.size(1), device=q.device)
        if block_table is not None:
            places = block_table[sequences, slots // page], slots % page
        else:
            places = sequences if rows is None else rows[:, None], slots
        k_cache[places], v_cache[places], used = k, v, used + k.size(1)
    k, v = _in_use(k_cache, rows)[:batch], _in_use(v_cache, rows)[:batch]
    if cache_leftpad is not None:
        shifted = (torch.arange(room, device=q.device) + cache_leftpad[:, None]) % room
        k, v, used = k[sequences, shifted], v[sequences, shifted], used - cache_leftpad
    options = Options(
        0.0, softmax_scale, causal, window_size, softcap, alibi_slopes, return_softmax_lse
    )
    packing = Packing(_offsets(batch, length, q), _offsets(batch, room, q), length, room, used)
    output, log_sums = attend(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), options, packing)
    output = output.unflatten(0, (batch, length))
    if not return_softmax_lse or log_sums is None:
        return output
    return output, log_sums.unflatten(1, (batch, length)).transpose(0, 1)
