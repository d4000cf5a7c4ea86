"""Rotary embeddings."""

import torch
from torch import Tensor


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotate pairs of the first features of `x`. The tables are [positions, pairs]."""
    positions, starts = torch.arange(x.size(-3), device=x.device), seqlen_offsets
    if cu_seqlens is not None:
        document = torch.bucketize(positions, cu_seqlens[1:-1], right=True)
        positions = positions - cu_seqlens[document]
        starts = starts[document] if isinstance(starts, Tensor) else starts
    elif isinstance(starts, Tensor):
        starts = starts[:, None]
    cos, sin = (table[positions + starts].unsqueeze(-2).float() for table in (cos, sin))
    width, within_pair = 2 * cos.size(-1), -1 if interleaved else -2
    pairs = x[..., :width].unflatten(-1, (-1, 2) if interleaved else (2, -1))
    real, imaginary = pairs.unbind(within_pair)
    turned = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], within_pair)
    result = torch.cat([turned.flatten(-2).to(x.dtype), x[..., width:]], -1)
    return x.copy_(result) if inplace else result


apply_rotary_emb_func = apply_rotary_emb
