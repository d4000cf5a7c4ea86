"""`torch.tpu.ops`: ops that only XLA has."""

from collections.abc import Sequence
from typing import Any

import torch

_BARRIER = "torchtpu::optimization_barrier"


def optimization_barrier(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return copies of the inputs. XLA moves, fuses and merges no work across them."""
    return list(torch.ops.torchtpu.optimization_barrier(list(inputs))) if inputs else []


def _copies(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs]


def _gradients(_context: Any, gradients: list[torch.Tensor]) -> list[torch.Tensor]:
    return optimization_barrier(gradients)


def register() -> None:
    torch.library.define(_BARRIER, "(Tensor[] inputs) -> Tensor[]")
    for key in ("CPU", "Meta"):
        torch.library.impl(_BARRIER, key, _copies)
    torch.library.register_autograd(_BARRIER, _gradients)
