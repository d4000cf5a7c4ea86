"""Spells our fused attention out in PyTorch's ops, for what Go's rule cannot serve.

That is a second derivative, and an exported graph on the CPU. Both hold the whole score matrix, as
they do on `cpu`.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchtpu._libraries import lasting_library

_FORWARD = "_scaled_dot_product_fused_attention_overrideable"
_BACKWARD = f"{_FORWARD}_backward"
_IN_PARTS = "torchtpu::attention_backward_in_parts"
# A library's registrations last only as long as it does.
_ours = lasting_library("torchtpu", "FRAGMENT")
_aten = lasting_library("aten", "IMPL")


@dataclass
class _Parts:
    """The tensors are in the dtype of the arithmetic, and all have the query's heads."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    scores: Tensor
    weights: Tensor
    dropout: Tensor | float


def _parts(
    inputs: tuple[Tensor, Tensor, Tensor],
    bias: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    seed: Tensor,
) -> _Parts:
    heads, wide = inputs[0].size(1), torch.promote_types(inputs[0].dtype, torch.float32)
    query, key, value = (x.to(wide).repeat_interleave(heads // x.size(1), 1) for x in inputs)
    scale = query.size(3) ** -0.5 if scale is None else scale
    scores = query @ key.mT * scale
    if bias is not None:
        scores = scores + bias
    if is_causal:
        is_later = scores.new_ones(scores.shape[2:], dtype=torch.bool).triu(1)
        scores = scores.masked_fill(is_later, -torch.inf)
    dropout: Tensor | float = 1.0
    if dropout_p:
        kept = torch.ops.torchtpu.kept_by_attention(seed, scores.shape, dropout_p)
        dropout = kept.to(wide) * (1 / (1 - dropout_p) if dropout_p < 1 else 0)
    return _Parts(query, key, value, scale, scores, torch._safe_softmax(scores, 3), dropout)


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    _debugs: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    seed = torch.randint(1 << 62, ()) if dropout_p else torch.tensor(0)
    parts = _parts((query, key, value), bias, dropout_p, is_causal, scale, seed)
    output = ((parts.weights * parts.dropout) @ parts.value).to(query.dtype)
    # The views that an exported graph takes of the output assume the query's strides.
    if output.shape == query.shape:
        output = torch.empty_like(query).copy_(output)
    lengths = query.size(2), key.size(2)
    return output, parts.scores.logsumexp(3), None, None, *lengths, seed, seed.clone(), None


def _backward(*arguments: Any, scale: float | None = None) -> tuple[Tensor | None, ...]:
    grad, query, key, value, bias, wanted, *_, dropout_p, is_causal, seed, _ = arguments
    parts = _parts((query, key, value), bias, dropout_p, is_causal, scale, seed)
    grad = grad.to(parts.scores.dtype)
    to_weights = grad @ parts.value.mT * parts.dropout
    to_scores = parts.weights * (to_weights - (parts.weights * to_weights).sum(3, keepdim=True))

    def summed(gradient: Tensor, like: Tensor) -> Tensor:
        return torch.unflatten(gradient, 1, (like.size(1), -1)).sum(2).to(like.dtype)

    return (
        summed(to_scores @ parts.key * parts.scale, query),
        summed(to_scores.mT @ parts.query * parts.scale, key),
        summed((parts.weights * parts.dropout).mT @ grad, value),
        to_scores.sum_to_size(bias.shape).to(bias.dtype) if wanted[3] else None,
    )


def _kept_on_cpu(seed: Tensor, sizes: list[int], dropout_p: float) -> Tensor:
    draws: Tensor = torch.rand(sizes, generator=torch.Generator().manual_seed(int(seed)))
    return draws.ge(dropout_p)


def register() -> None:
    kept = _ours.define("kept_by_attention(Tensor seed, int[] sizes, float dropout_p) -> Tensor")
    _ours.impl(kept, _kept_on_cpu, "CPU")
    signature = str(getattr(torch.ops.aten, _BACKWARD).default._schema).partition(_BACKWARD)[2]
    torch.library.define(_IN_PARTS, signature, lib=_ours)
    _ours.impl(_IN_PARTS, _backward, "CompositeImplicitAutograd")
    _aten.impl(_FORWARD, _forward, "CPU")
    _aten.impl(_BACKWARD, _backward, "CPU")
