"""Attention in the layouts of xformers."""

import torch
from torch import Tensor

from .attn_bias import AttentionBias, BlockDiagonalMask, LowerTriangularMask

__all__ = [
    "AttentionBias",
    "BlockDiagonalMask",
    "LowerTriangularMask",
    "memory_efficient_attention",
]


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: object = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """Between length and width lie no dimensions, the heads, or groups and then their heads."""
    shape = (*query.shape[:-1], value.size(-1))
    inputs = [x.reshape(*x.shape[:2], -1, x.size(-1)) for x in (query, key, value)]
    if isinstance(attn_bias, Tensor):
        scores = (shape[0], *shape[2:-1], shape[1], key.size(1))
        attn_bias = AttentionBias(attn_bias.expand(scores).reshape(shape[0], -1, *scores[-2:]))
    output = (attn_bias or AttentionBias()).attend(inputs, p, scale)
    return output.reshape(shape).contiguous().to(output_dtype or output.dtype)
