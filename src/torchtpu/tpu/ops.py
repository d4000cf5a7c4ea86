"""`torch.tpu.ops`: ops that PyTorch lacks, under Google's names where its backend has them."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtpu import _runtime

_BARRIER = "torchtpu::optimization_barrier"
_PAGED = "torchtpu::paged_attention"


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


def empty_pages(
    count: int, slots: int, heads: int, width: int, dtype: torch.dtype, device: Any = "tpu"
) -> Tensor:
    """Return a cache for `paged_attention`, with room for `slots` tokens in each page.

    For a TPU, the heads and their width are rounded up to what its kernel takes.
    """
    if _runtime.aim.topology or _runtime.describe()["platform"] == "tpu":
        heads, width = _runtime.command("page_shape", heads=heads, width=width, size=dtype.itemsize)
    return torch.zeros(count, slots, 2 * heads, width, dtype=dtype, device=device)


def paged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pages: Tensor,
    table: Tensor,
    lengths: Tensor,
    offsets: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    key_scale: float = 1.0,
    value_scale: float = 1.0,
) -> Tensor:
    """Write new keys and values into a cache, and attend causally to all that their sequences have.

    The first three are [tokens, heads, width]. The tokens of sequence `i` are those from
    `offsets[i]` to `offsets[i + 1]`, and any others get zeros. With them it has `lengths[i]`,
    in the pages that `table[i]` lists. A `window` counts the query's own token. A cache of 8 bits
    holds keys and values divided by their scales. There is no gradient.
    """
    is_cache = pages.dim() == 4 and (pages.is_floating_point() or pages.dtype == torch.int8)
    if not (
        is_cache
        and query.dim() == 3
        and query.is_floating_point()
        and key.shape == value.shape == (query.size(0), key.size(1), query.size(2))
        and query.size(1) % key.size(1) == 0
        and pages.size(2) % 2 == 0
        and 2 * key.size(1) <= pages.size(2)
        and key.size(2) <= pages.size(3)
    ):
        raise ValueError(
            f"paged_attention got a query of {list(query.shape)}, a key of {list(key.shape)} and a "
            f"value of {list(value.shape)}, which do not fit each other or pages of "
            f"{list(pages.shape)} and {pages.dtype}"
        )
    if table.dim() != 2 or (lengths.shape, offsets.shape) != ((len(table),), (len(table) + 1,)):
        raise ValueError(
            "paged_attention needs a row of the table and a length for each sequence, and one "
            f"offset more, but got {list(table.shape)}, {list(lengths.shape)} and "
            f"{list(offsets.shape)}"
        )
    if window is not None and window < 1:
        raise ValueError(f"a window must hold at least the query's own token, but is {window}")
    scale = query.size(2) ** -0.5 if scale is None else scale
    with torch.no_grad():
        output: Tensor = torch.ops.torchtpu.paged_attention(
            *(query, key, value, pages, table, lengths, offsets),
            *(scale, window or 0, soft_cap or 0.0, key_scale, value_scale),
        )
    return output


def _copies(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs]


def _gradients(_context: Any, gradients: list[torch.Tensor]) -> list[torch.Tensor]:
    return optimization_barrier(gradients)


def register() -> None:
    torch.library.define(_BARRIER, "(Tensor[] inputs) -> Tensor[]")
    for key in ("CPU", "Meta"):
        torch.library.impl(_BARRIER, key, _copies)
    torch.library.register_autograd(_BARRIER, _gradients)
    torch.library.define(
        _PAGED,
        "(Tensor query, Tensor key, Tensor value, Tensor(a!) pages, Tensor table, Tensor lengths, "
        "Tensor offsets, float scale, int window, float soft_cap, float key_scale, "
        "float value_scale) -> Tensor",
    )
    torch.library.impl(_PAGED, "Meta", lambda query, *_: query.new_empty(query.shape))
