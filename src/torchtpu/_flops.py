"""Tells `FlopCounterMode` the work of the ops that the CPU would spell out, and we fuse."""

from types import ModuleType
from typing import Any

import torch


def register(counter: ModuleType) -> None:
    """A formula gets the op's arguments, with shapes in the place of tensors."""
    aten, ours = torch.ops.aten, torch.ops.torchtpu

    def matmul(rows: torch.Size, weight: torch.Size) -> int:
        return 2 * rows[0] * weight.numel()

    formulas: dict[Any, Any] = {
        aten._scaled_dot_product_fused_attention_overrideable: (
            lambda *shapes, **_: counter.sdpa_flop_count(*shapes[:3])
        ),
        aten._scaled_dot_product_fused_attention_overrideable_backward: (
            lambda *shapes, **_: counter.sdpa_backward_flop_count(*shapes[:4])
        ),
        ours.linear_losses: lambda *shapes, **_: matmul(*shapes[:2]),
        # The logits are computed again, and then each of two gradients if it is wanted.
        ours.linear_losses_backward: (
            lambda *shapes, **_: matmul(*shapes[:2]) * (1 + sum(shapes[-1][:2]))
        ),
    }
    for op, formula in formulas.items():
        if op not in counter.flop_registry:
            counter.register_flop_formula(op)(formula)
