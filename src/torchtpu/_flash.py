"""Attention in FlashAttention's layout and with its options, for the packages that stand in."""

import warnings
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Packing:
    """Documents that lie end to end. Each vector of offsets has one more than there are of them."""

    queries: Tensor
    keys: Tensor
    longest_query: int
    longest_key: int
    used_keys: Tensor | None = None
    """If this is given, only so many of each document's keys count."""


@dataclass(frozen=True)
class Options:
    """A causal mask and a window line the last query of a document up with its last key."""

    dropout_p: float = 0.0
    scale: float | None = None
    is_causal: bool = False
    window: tuple[int, int] = (-1, -1)
    softcap: float = 0.0
    slopes: Tensor | None = None
    """ALiBi's, for each head or for each document and head."""
    wants_log_sums: bool = False


def attend(
    query: Tensor, key: Tensor, value: Tensor, options: Options, packing: Packing | None = None
) -> tuple[Tensor, Tensor | None]:
    """Return the output, and the log of each softmax's sum if that is wanted.

    Tensors are [batch, length, heads, width], or [tokens, heads, width] if they are packed.
    """
    if options.softcap or options.slopes is not None:
        return _with_changed_scores(query, key, value, options, packing)
    left, right = options.window
    is_plain = packing is None and max(left, right) < 0 and not options.wants_log_sums
    if is_plain and (not options.is_causal or query.size(1) == key.size(1)):
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
        output = F.scaled_dot_product_attention(
            query,
            key,
            value,
            dropout_p=options.dropout_p,
            is_causal=options.is_causal,
            scale=options.scale,
            enable_gqa=True,
        )
        return output.transpose(1, 2).contiguous(), None
    documents = (
        (packing.queries, packing.keys, int(packing.longest_query), int(packing.longest_key))
        if packing
        else (None, None, query.size(1), key.size(1))
    )
    output, log_sums, *_ = torch.ops.aten._flash_attention_forward(
        *(query, key, value, *documents, options.dropout_p, options.is_causal, False),
        scale=options.scale,
        window_size_left=left if left >= 0 else None,
        window_size_right=right if right >= 0 else None,
        seqused_k=packing and packing.used_keys,
    )
    return output.contiguous(), log_sums


def _with_changed_scores(
    query: Tensor, key: Tensor, value: Tensor, options: Options, packing: Packing | None
) -> tuple[Tensor, Tensor | None]:
    """Flex attention can change scores, and only plain attention has dropout."""
    from torch.nn.attention.flex_attention import AuxRequest, flex_attention

    if packing:
        query, key, value = query[None], key[None], value[None]
    (batch, rows, heads, _), device = query.shape, query.device
    # These four tensors are [batch, rows].
    row = torch.arange(rows, device=device).expand(batch, rows)
    if packing:
        document = torch.bucketize(row, packing.queries[1:-1], right=True)
        first, end = packing.keys[document], packing.keys[document + 1]
        end = end if packing.used_keys is None else first + packing.used_keys[document]
        diagonal = row + end - packing.queries[document + 1]
    else:
        document = torch.arange(batch, device=device)[:, None].expand(batch, rows)
        first, end = torch.zeros_like(row), torch.full_like(row, key.size(1))
        diagonal = row + key.size(1) - rows
    left, right = options.window[0], 0 if options.is_causal else options.window[1]
    first = first if left < 0 else first.maximum(diagonal - left)
    end = end if right < 0 else end.minimum(diagonal + right + 1)
    slopes = torch.zeros(heads, device=device) if options.slopes is None else options.slopes
    slopes = slopes[document] if slopes.dim() == 2 else slopes.expand(batch, rows, heads)

    def changed(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        if options.softcap:
            score = (score / options.softcap).tanh() * options.softcap
        score = score - slopes[b, i, h] * (diagonal[b, i] - j).abs()
        return score.where((first[b, i] <= j) & (j < end[b, i]), -torch.inf)

    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    log_sums = None
    if not options.dropout_p:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
            output, extras = flex_attention(
                *(query, key, value, changed),
                scale=options.scale,
                enable_gqa=True,
                return_aux=AuxRequest(lse=True),
            )
        log_sums = extras.lse[0] if packing and extras.lse is not None else extras.lse
    elif options.softcap or options.wants_log_sums:
        raise NotImplementedError(
            "on tpu, attention with dropout takes no softcap, and with ALiBi too it returns only "
            "its output"
        )
    else:
        sizes = batch, heads, rows, key.size(2)
        grids = torch.meshgrid([torch.arange(n, device=device) for n in sizes], indexing="ij")
        bias = changed(query.new_zeros(()), *grids).to(query.dtype)
        output = F.scaled_dot_product_attention(
            query, key, value, bias, options.dropout_p, scale=options.scale, enable_gqa=True
        )
    output = output.transpose(1, 2).contiguous()
    return output[0] if packing else output, log_sums
