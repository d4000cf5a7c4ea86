"""Attention on jagged tensors, as one op on their values, with their offsets as data."""

from typing import Any

import torch


def is_served(*tensors: Any) -> bool:
    """Whether each is [batch, heads, ragged length, width] with no holes, on one of our devices."""
    return all(
        getattr(t, "layout", None) == torch.jagged
        and t.device.type == "tpu"
        and (t.dim(), t._ragged_idx, t.lengths()) == (4, 2, None)
        for t in tensors
    )


def attend(
    query: Any, key: Any, value: Any, dropout_p: float, is_causal: bool, scale: float | None
) -> torch.Tensor:
    """PyTorch's own way to this op reads the offsets on the host."""
    tokens = [x.transpose(1, 2).values() for x in (query, key, value)]
    if torch.is_autocast_enabled("tpu") and query.dtype != torch.float64:
        tokens = [x.to(torch.get_autocast_dtype("tpu")) for x in tokens]
    # No document is longer than all of them, and the rule needs no better bound.
    longest = tokens[0].size(0), tokens[1].size(0)
    output = torch.ops.aten._flash_attention_forward(
        *tokens, query.offsets(), key.offsets(), *longest, dropout_p, is_causal, False, scale=scale
    )[0]
    return torch.nested.nested_tensor_from_jagged(
        output,
        query.offsets(),
        min_seqlen=query._maybe_min_seqlen,
        max_seqlen=query._maybe_max_seqlen,
    ).transpose(1, 2)
