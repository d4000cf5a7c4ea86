"""Hands `linear_cross_entropy` to Go's rule, which never holds the whole logits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from torchtpu._libraries import lasting_library

# Logits up to this count take next to no memory, and are not worth computing twice.
_FEW_LOGITS = 1 << 20
_ARGUMENTS = (
    "Tensor input, Tensor weight, Tensor? bias, Tensor target, Tensor? class_weights, "
    "int ignore_index, float smoothing"
)
_library = lasting_library("torchtpu", "FRAGMENT")


def _is_plain(tensors: list[Tensor]) -> bool:
    """Whether no subclass, mode, transform or export is to see the loss's parts."""
    return not (
        torch.overrides.has_torch_function(tensors)
        or any(is_traceable_wrapper_subclass(t) or t.device != tensors[0].device for t in tensors)
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch.compiler.is_exporting()
    )


def in_blocks(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: object = None,
) -> Tensor | None:
    """Return the loss, or None for a call that is left to PyTorch, as a wrong one is."""
    layer = [t for t in (input, linear_weight, linear_bias) if t is not None]
    labels = [t for t in (target, weight) if t is not None]
    if not _is_plain(layer + labels) or input.dim() != 2 or linear_weight.dim() != 2:
        return None
    rows, classes, dtype = input.size(0), linear_weight.size(0), input.dtype
    if torch.is_autocast_enabled("tpu") and dtype != torch.float64:
        layer, dtype = [t.to(torch.get_autocast_dtype("tpu")) for t in layer], torch.float32
    has_indices = target.dtype == torch.int64 and target.shape == (rows,)
    has_shares = target.dtype == dtype and target.shape == (rows, classes) and ignore_index is None
    if not (
        rows * classes > _FEW_LOGITS
        and input.size(1) == linear_weight.size(1)
        and all(t.is_floating_point() and t.dtype == layer[0].dtype for t in layer)
        and all(t is None or t.shape == (classes,) for t in (linear_bias, weight))
        and (weight is None or weight.dtype == dtype)
        and (has_indices or has_shares)
        and not any(t.requires_grad for t in labels)
        and reduction in ("none", "sum", "mean")
        and 0 <= label_smoothing <= 1
    ):
        return None
    ignored = -100 if ignore_index is None else ignore_index
    results: tuple[Tensor, ...] = torch.ops.torchtpu.linear_losses(
        *[*layer, None][:3], target, weight, ignored, label_smoothing
    )
    losses, divisor, _ = results
    if reduction != "none":
        losses = losses.sum() / divisor if reduction == "mean" else losses.sum()
    return losses.to(dtype)


def _fake_losses(input: Tensor, *_: Any) -> tuple[Tensor, ...]:
    wide, rows = torch.promote_types(input.dtype, torch.float32), input.size(0)
    return tuple(input.new_empty(sizes, dtype=wide) for sizes in ([rows], [], [3, rows]))


def _fake_gradients(input: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    sizes = zip((input.shape, weight.shape, weight.shape[:1]), rest[-1], strict=True)
    return tuple(input.new_empty(shape if is_wanted else 0) for shape, is_wanted in sizes)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:5], output[2])
    ctx.mark_non_differentiable(*output[1:])
    ctx.numbers = inputs[5:]


def _gradients(context: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, statistics = context.saved_tensors
    wanted = context.needs_input_grad[:3]
    if torch.is_grad_enabled():
        found = _differentiable_gradients(tensors, context.numbers, grad, wanted)
    else:
        found = torch.ops.torchtpu.linear_losses_backward(
            *tensors, *context.numbers, statistics, grad, wanted
        )
    return *(g if w else None for g, w in zip(found, wanted, strict=True)), *[None] * 4


def _differentiable_gradients(
    tensors: list[Any], numbers: tuple[int, float], grad: Tensor, wanted: tuple[bool, ...]
) -> list[Tensor | None]:
    """A second derivative takes the whole logits."""
    # Each gets a node of its own, since one may have been computed from another.
    layer = [t.view_as(t) if w else t for t, w in zip(tensors[:3], wanted, strict=True)]
    target, class_weights = tensors[3:]
    losses = F.cross_entropy(
        F.linear(*layer).to(grad.dtype),
        target.to(grad.dtype) if target.is_floating_point() else target,
        None if class_weights is None else class_weights.to(grad.dtype),
        ignore_index=numbers[0],
        reduction="none",
        label_smoothing=numbers[1],
    )
    leaves = [t for t, w in zip(layer, wanted, strict=True) if w]
    found = iter(torch.autograd.grad(losses, leaves, grad, create_graph=True))
    return [next(found) if is_wanted else None for is_wanted in wanted]


def register() -> None:
    forward = _library.define(f"linear_losses({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)")
    backward = _library.define(
        f"linear_losses_backward({_ARGUMENTS}, Tensor statistics, Tensor grad, bool[] wanted) "
        "-> (Tensor, Tensor, Tensor)"
    )
    _library.impl(forward, _fake_losses, "Meta")
    _library.impl(backward, _fake_gradients, "Meta")
    torch.library.register_autograd(f"torchtpu::{forward}", _gradients, setup_context=_remember)
