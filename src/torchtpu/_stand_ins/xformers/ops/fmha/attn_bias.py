"""Masks that are described, and so need no element for each pair of tokens."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtpu._flash import Options, Packing, attend


class AttentionBias:
    """Adds a tensor to the scores, if it has one."""

    is_causal: ClassVar[bool] = False

    def __init__(self, bias: Tensor | None = None) -> None:
        self._bias = bias

    def to(self, device: Any) -> Self:
        """A mask takes the device of the query."""
        return self

    def attend(self, inputs: list[Tensor], dropout_p: float, scale: float | None) -> Tensor:
        query, key, value = (x.transpose(1, 2) for x in inputs)
        bias = self._bias
        if bias is not None and self.is_causal:
            is_later = bias.new_ones(query.size(2), key.size(2), dtype=torch.bool).triu(1)
            bias = bias.masked_fill(is_later, -torch.inf)
        is_causal = self.is_causal and bias is None
        output = F.scaled_dot_product_attention(
            query, key, value, bias, dropout_p, is_causal, scale=scale
        )
        return output.transpose(1, 2)


class LowerTriangularMaskWithTensorBias(AttentionBias):
    is_causal = True


class LowerTriangularMask(LowerTriangularMaskWithTensorBias):
    """The first query sees the first key."""

    def __init__(self, device: Any = None) -> None:
        super().__init__()

    def add_bias(self, bias: Tensor) -> LowerTriangularMaskWithTensorBias:
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularFromBottomRightMask(AttentionBias):
    """The last query sees the last key."""

    def attend(self, inputs: list[Tensor], dropout_p: float, scale: float | None) -> Tensor:
        query, key, value = inputs
        return attend(query, key, value, Options(dropout_p, scale, is_causal=True))[0]


@dataclass
class BlockDiagonalMask(AttentionBias):
    """Keeps attention within each of the documents that lie end to end in a batch of one."""

    query_lengths: Sequence[int]
    key_lengths: Sequence[int]
    _batch_sizes: Sequence[int] | None = None
    """How many documents each of the tensors that were joined held."""

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, *, device: Any = None
    ) -> Self:
        return cls(list(q_seqlen), list(q_seqlen if kv_seqlen is None else kv_seqlen))

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple[Self, Tensor]:
        lengths = [x.size(1) for x in tensors for _ in range(x.size(0))]
        joined = torch.cat([x.flatten(0, 1) for x in tensors])[None]
        return cls(lengths, lengths, [x.size(0) for x in tensors]), joined

    def split(self, tensor: Tensor) -> list[Tensor]:
        lengths, batches = iter(self.query_lengths), self._batch_sizes
        batches = batches or [1] * len(self.query_lengths)
        parts = tensor.split_with_sizes([sum(itertools.islice(lengths, n)) for n in batches], 1)
        return [x.reshape(n, -1, *x.shape[2:]) for n, x in zip(batches, parts, strict=True)]

    def make_causal(self) -> "BlockDiagonalCausalMask":
        return BlockDiagonalCausalMask(self.query_lengths, self.key_lengths, self._batch_sizes)

    def make_causal_from_bottomright(self) -> "BlockDiagonalCausalFromBottomRightMask":
        return BlockDiagonalCausalFromBottomRightMask(
            self.query_lengths, self.key_lengths, self._batch_sizes
        )

    def attend(self, inputs: list[Tensor], dropout_p: float, scale: float | None) -> Tensor:
        query, key, value = (x.flatten(0, 1) for x in inputs)
        both = self.query_lengths, self.key_lengths
        if (len(query), len(key)) != (sum(both[0]), sum(both[1])):
            raise ValueError(
                f"the mask is for {sum(both[0])} queries and {sum(both[1])} keys, but there are "
                f"{len(query)} and {len(key)}"
            )
        queries, keys = (
            query.new_tensor([0, *itertools.accumulate(each)], dtype=torch.int32) for each in both
        )
        packing = Packing(queries, keys, max(both[0]), max(both[1]))
        return attend(query, key, value, Options(dropout_p, scale, self.is_causal), packing)[0]


class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    is_causal = True


class BlockDiagonalCausalMask(BlockDiagonalCausalFromBottomRightMask):
    """A document's first query sees its first key."""

    def attend(self, inputs: list[Tensor], dropout_p: float, scale: float | None) -> Tensor:
        if list(self.query_lengths) == list(self.key_lengths):
            return super().attend(inputs, dropout_p, scale)
        lengths = self.query_lengths, self.key_lengths, self.key_lengths
        parts = (x.split_with_sizes(each, 1) for x, each in zip(inputs, lengths, strict=True))
        documents = map(list, zip(*parts, strict=True))
        return torch.cat([LowerTriangularMask().attend(x, dropout_p, scale) for x in documents], 1)
