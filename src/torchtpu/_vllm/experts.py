"""vLLM's mixtures of experts, on grouped matmuls. Importing this registers them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from torchtpu.tpu import ops

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


def _route(layer: Any, x: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights and the indices of each token's experts."""
    if layer.custom_routing_function:
        weights, experts = layer.custom_routing_function(x, logits, layer.top_k, layer.renormalize)
        return weights, experts.long()
    scores = (
        logits.float().softmax(1) if layer.scoring_func == "softmax" else logits.float().sigmoid()
    )
    bias = layer.e_score_correction_bias
    ranked = scores if bias is None else scores + bias
    if layer.use_grouped_topk:
        groups = ranked.unflatten(1, (layer.num_expert_group, -1))
        merits = groups.amax(2) if bias is None else groups.topk(2).values.sum(2)
        best = merits.topk(layer.topk_group).indices
        is_open = (best[..., None] == torch.arange(merits.size(1), device=x.device)).any(1)
        ranked = groups.masked_fill(~is_open[..., None], -torch.inf).flatten(1)
    experts = ranked.topk(layer.top_k).indices
    weights = scores.gather(1, experts)
    weights = weights / weights.sum(1, keepdim=True) if layer.renormalize else weights
    return weights * layer.routed_scaling_factor, experts


@UnquantizedFusedMoEMethod.register_oot
class Experts(UnquantizedFusedMoEMethod):
    # vLLM's own router calls a kernel for a GPU.
    is_monolithic = True

    def process_weights_after_loading(self, layer: Any) -> None:
        is_plain = not (
            self.moe.has_bias or layer.swiglu_limit or layer.apply_router_weight_on_input
        )
        is_known = layer.activation.value in _ACTIVATIONS and layer.scoring_func in (
            "softmax",
            "sigmoid",
        )
        if not (is_plain and is_known):
            raise ValueError(
                f"vLLM on tpu serves experts that are gated by one of {', '.join(_ACTIVATIONS)}, "
                "with no bias or clamp, and whose weights scale their outputs"
            )

    def apply_monolithic(self, layer: Any, x: Tensor, router_logits: Tensor, **_: object) -> Tensor:
        weights, experts = _route(layer, x, router_logits)
        order = experts.flatten().argsort(stable=True)
        counts = (experts.view(-1, 1) == torch.arange(len(layer.w2_weight), device=x.device)).sum(0)
        gate, up = ops.ragged_dot(x[order // layer.top_k], layer.w13_weight.mT, counts).chunk(2, 1)
        rows = ops.ragged_dot(
            _ACTIVATIONS[layer.activation.value](gate) * up, layer.w2_weight.mT, counts
        )
        each: Tensor = rows[order.argsort()].view(*experts.shape, -1) * weights[..., None]
        return each.sum(1).to(x.dtype)
