"""Turns a padded batch into packed tokens, and back."""

import torch
import torch.nn.functional as F
from torch import Tensor


def index_first_axis(values: Tensor, indices: Tensor) -> Tensor:
    return values[indices]


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put((indices,), values)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Return the tokens, their places, the offsets, the longest length and the lengths in use."""
    is_kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    lengths, used = (mask.sum(-1, dtype=torch.int32) for mask in (is_kept, attention_mask))
    places = is_kept.flatten().nonzero().flatten()
    offsets = F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return hidden_states.flatten(0, 1)[places], places, offsets, int(lengths.max()), used


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    padded = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return padded.view(batch, seqlen, *padded.shape[1:])
