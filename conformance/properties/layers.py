"""Layers that draw random numbers, which differ between devices.

Each entry seeds its generator, so the device's draws can be made again. The device's result, and so
its gradient, must equal what the CPU computes from those draws.
"""

from unittest import mock

import torch
import torch.nn.functional as F
from torch.testing._utils import wrapper_set_seed

from conformance.properties import defines


def fractional_pool(function, rank):
    def pools_the_drawn_windows(sample, result):
        x = sample.input
        if x.is_tpu or "_random_samples" in sample.kwargs:
            return result
        planes = x.shape[:-rank] if x.dim() == rank + 2 else (1, x.shape[0])
        draws = wrapper_set_seed(torch.rand, *planes, rank, dtype=x.dtype, device="tpu")
        return function(x, *sample.args, **sample.kwargs, _random_samples=draws.cpu())

    return pools_the_drawn_windows


defines("nn.functional.fractional_max_pool2d")(fractional_pool(F.fractional_max_pool2d, 2))
defines("nn.functional.fractional_max_pool3d")(fractional_pool(F.fractional_max_pool3d, 3))


def attention_weights(query, key, value, **kwargs):
    """Values that are the identity reveal the weights."""
    identity = torch.eye(value.shape[-2], dtype=value.dtype).to(value.device)
    identity = identity.expand(*value.shape[:-1], -1)
    return wrapper_set_seed(F.scaled_dot_product_attention, query, key, identity, **kwargs)


@defines("nn.functional.scaled_dot_product_attention")
def attends_through_the_drawn_mask(sample, result):
    dropout = sample.kwargs["dropout_p"]
    if dropout == 0 or result.is_tpu:
        return result, True
    # A query of zeros gives equal scores, so no weight underflows.
    probe = (t.detach().tpu() for t in (torch.zeros_like(sample.input), *sample.args))
    kept = attention_weights(*probe, **sample.kwargs).cpu() != 0
    wide = torch.promote_types(result.dtype, torch.float32)
    query, key, value = (t.to(wide) for t in (sample.input, *sample.args))
    undropped = attention_weights(query, key, value, **{**sample.kwargs, "dropout_p": 0.0})
    expected = (undropped * kept / (1 - dropout)) @ value
    # Five standard deviations of the share that is kept.
    visible = (undropped != 0).sum().item()
    margin = 5 * (dropout * (1 - dropout) / visible) ** 0.5
    return expected.to(result.dtype), abs(kept.sum().item() / visible - (1 - dropout)) < margin


@defines("nn.functional.multi_head_attention_forward")
def projects_through_the_drawn_mask(sample, result):
    if sample.input.is_tpu or not sample.kwargs["training"]:
        return result
    dropout = F.dropout

    def replayed(weights, p):
        return weights * wrapper_set_seed(dropout, torch.ones_like(weights, device="tpu"), p).cpu()

    with mock.patch.object(F, "dropout", replayed):
        return F.multi_head_attention_forward(sample.input, *sample.args, **sample.kwargs)
