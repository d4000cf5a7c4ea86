"""Layers that draw random numbers, which differ between devices.

Each entry seeds its generator, so its draws can be made again. The property is that the result, and
so its gradient, equals what the CPU computes from those same draws.
"""

from unittest import mock

import torch
import torch.nn.functional as F
from torch.testing._utils import wrapper_set_seed
from torch.utils._pytree import tree_leaves, tree_map_only

from conformance.properties import defines


def arguments_on_cpu(sample):
    """Gradients flow back through these copies to the sample."""
    arguments = (sample.input, *sample.args), dict(sample.kwargs)
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, arguments)


def residuals(result, expected):
    pairs = zip(tree_leaves(result), tree_leaves(expected), strict=True)
    return [got.cpu() - wanted for got, wanted in pairs]


def agreement(result, expected):
    """Return residuals in units of the largest element, since zero has no relative tolerance."""
    verdicts = residuals(result, expected)
    for i, wanted in enumerate(tree_leaves(expected)):
        verdicts[i] = verdicts[i] / wanted.detach().abs().max().clamp(min=1)
        if wanted.dtype in (torch.bfloat16, torch.float16):
            verdicts[i] = verdicts[i].abs() <= 2 * torch.finfo(wanted.dtype).eps
    return verdicts


def fractional_pool(function, rank):
    def pools_the_drawn_windows(sample, result):
        if "_random_samples" in sample.kwargs:
            return result
        x = sample.input
        planes = x.shape[:-rank] if x.dim() == rank + 2 else (1, x.shape[0])
        draws = wrapper_set_seed(torch.rand, *planes, rank, dtype=x.dtype, device=x.device)
        args, kwargs = arguments_on_cpu(sample)
        return residuals(result, function(*args, **kwargs, _random_samples=draws.cpu()))

    return pools_the_drawn_windows


defines("nn.functional.fractional_max_pool2d")(fractional_pool(F.fractional_max_pool2d, 2))
defines("nn.functional.fractional_max_pool3d")(fractional_pool(F.fractional_max_pool3d, 3))


@defines("nn.functional.scaled_dot_product_attention")
def attends_through_the_drawn_mask(sample, result):
    dropout = sample.kwargs["dropout_p"]
    if dropout == 0:
        return result

    def weights(query, key, value, **kwargs):
        """Values that are the identity reveal the weights."""
        identity = torch.eye(value.shape[-2], dtype=value.dtype).to(value.device)
        identity = identity.expand(*value.shape[:-1], -1)
        return wrapper_set_seed(F.scaled_dot_product_attention, query, key, identity, **kwargs)

    # A query of zeros gives equal scores, so no weight underflows.
    kept = weights(torch.zeros_like(sample.input), *sample.args, **sample.kwargs).cpu() != 0
    args, kwargs = arguments_on_cpu(sample)
    query, key, value = (t.double() for t in args)
    undropped = weights(query, key, value, **{**kwargs, "dropout_p": 0.0})
    expected = (undropped * kept / (1 - dropout)) @ value
    # Five standard deviations of the share that is kept.
    visible = (undropped != 0).sum().item()
    margin = 5 * (dropout * (1 - dropout) / visible) ** 0.5
    keeps_its_share = abs(kept.sum().item() / visible - (1 - dropout)) < margin
    return agreement(result, expected.to(result.dtype)), keeps_its_share


@defines("nn.functional.multi_head_attention_forward")
def projects_through_the_drawn_mask(sample, result):
    if not sample.kwargs["training"]:
        return result
    dropout = F.dropout

    def replayed(weights, p):
        ones = torch.ones_like(weights, device=sample.input.device)
        return weights * wrapper_set_seed(dropout, ones, p).cpu()

    args, kwargs = arguments_on_cpu(sample)
    with mock.patch.object(F, "dropout", replayed):
        return agreement(result, F.multi_head_attention_forward(*args, **kwargs))
