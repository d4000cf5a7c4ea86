"""Gives a true reference where the CPU's kernel misreads a tensor that has gaps.

The fused optimizers ignore strides, and the CTC loss ignores those of concatenated targets, so on
the CPU their results change with the layout. The device still gets the tensors as they are.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only


def call_densely(function: Callable[..., object], *args: Any, **kwargs: Any) -> object:
    """Replace CPU tensors that have gaps with dense copies, and write those back afterwards."""
    copies = []

    def dense(tensor: Tensor) -> Tensor:
        if not tensor.is_cpu or tensor.is_contiguous():
            return tensor
        copy = tensor.contiguous()
        copies.append((tensor, copy, copy._version))
        return copy

    args, kwargs = tree_map_only(Tensor, dense, (args, kwargs))
    result = function(*args, **kwargs)
    for tensor, copy, version in copies:
        # A write through `data` leaves the version as it was.
        (tensor.data if copy._version == version else tensor).copy_(copy.detach())
    return result
