"""`torch.tpu.ops`: ops that PyTorch lacks, under the names that Google's backend gives them."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_BARRIER = "torchtpu::optimization_barrier"


def optimization_barrier(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return copies of the inputs. XLA moves, fuses and merges no work across them."""
    return list(torch.ops.torchtpu.optimization_barrier(list(inputs))) if inputs else []


def ragged_dot(lhs: Tensor, rhs: Tensor, group_sizes: Tensor) -> Tensor:
    """Multiply each group of the rows of `lhs` by that group's matrix in `rhs`.

    The shapes are [rows, k], [groups, k, n] and [groups]. Rows after the last group give zeros.
    """
    if (lhs.dim(), rhs.dim(), group_sizes.dim()) != (2, 3, 1) or group_sizes.is_floating_point():
        raise ValueError(
            "ragged_dot takes [rows, k], [groups, k, n] and integers of shape [groups], but got "
            f"{list(lhs.shape)}, {list(rhs.shape)} and {group_sizes.dtype} "
            f"of shape {list(group_sizes.shape)}"
        )
    return torch._grouped_mm(lhs, rhs, group_sizes.cumsum(0, dtype=torch.int32))


def splash_sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    is_causal: bool = True,
    local_window_size: int | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attend over [batch, heads, length, width], causally unless told otherwise.

    With a window, each query sees itself and that many keys before it. The key and the value may
    have fewer heads than the query, whatever `enable_gqa` says.
    """
    if local_window_size is None:
        return F.scaled_dot_product_attention(
            q, k, v, is_causal=is_causal, scale=scale, enable_gqa=True
        )
    if local_window_size < 0 or q.size(2) != k.size(2):
        raise ValueError(
            "a window must not be negative, and needs as many queries as keys, but got "
            f"local_window_size={local_window_size}, {q.size(2)} queries and {k.size(2)} keys"
        )
    output: Tensor = torch.ops.aten._flash_attention_forward(
        *(x.transpose(1, 2) for x in (q, k, v)),
        *(None, None, q.size(2), k.size(2)),
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
        window_size_left=local_window_size,
    )[0]
    return output.transpose(1, 2)


def _copies(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs]


def _gradients(_context: Any, gradients: list[torch.Tensor]) -> list[torch.Tensor]:
    return optimization_barrier(gradients)


def register() -> None:
    torch.library.define(_BARRIER, "(Tensor[] inputs) -> Tensor[]")
    for key in ("CPU", "Meta"):
        torch.library.impl(_BARRIER, key, _copies)
    torch.library.register_autograd(_BARRIER, _gradients)
