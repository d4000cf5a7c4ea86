"""PyTorch's transforms and tools treat attention as they do on the CPU."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from parity import assert_matches_cpu
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

attend = partial(F.scaled_dot_product_attention, enable_gqa=True)


def inputs_of(width=8):
    """The CPU fuses attention only if the values are as wide as the keys."""
    return torch.randn(2, 4, 5, 8), torch.randn(2, 2, 6, 8), torch.randn(2, 2, 6, width)


@pytest.mark.parametrize("width", [8, 4])
def test_vmap_and_gradients_for_each_example(width):
    def mapped(queries, key, value):
        def loss(query):
            return attend(query, key, value, is_causal=True).square().sum()

        return torch.vmap(torch.func.grad_and_value(loss))(queries)

    assert_matches_cpu(mapped, torch.randn(3, 2, 4, 5, 8), *inputs_of(width)[1:])


def test_forward_mode():
    def tangents(query, key, value):
        with forward_ad.dual_level():
            dual = attend(forward_ad.make_dual(query, query.sin()), key, value)
            plain = forward_ad.unpack_dual(dual).tangent
        return plain, torch.func.jvp(attend, (query, key, value), (query, key.cos(), value))

    assert_matches_cpu(tangents, *inputs_of(4))


@pytest.mark.parametrize("is_causal", [False, True])
def test_double_backward(is_causal):
    def slopes(query, key, value, bias):
        inputs = [query, key, value] + [bias] * (not is_causal)
        output = attend(*inputs, is_causal=is_causal)
        return torch.autograd.grad(output.sin().sum(), inputs, create_graph=True)

    assert_matches_cpu(slopes, *inputs_of(4), torch.randn(5, 6), gradients=True)


def test_double_backward_with_dropout_agrees_with_differences():
    def dropping(x):
        torch.manual_seed(1)
        return attend(x, x, x, dropout_p=0.3)

    x = torch.randn(1, 1, 3, 2, dtype=torch.float64).to("tpu").requires_grad_()
    assert torch.autograd.gradgradcheck(dropping, x, fast_mode=True)


@pytest.mark.parametrize("dropout_p", [0, 0.1])
def test_the_flop_counter_counts_every_matmul(dropout_p):
    inputs = [x.to("tpu").requires_grad_() for x in inputs_of()]
    with FlopCounterMode(display=False) as counter:
        attend(*inputs, dropout_p=dropout_p).sum().backward()
    # The backward pass has four matmuls, and computes the scores again.
    assert counter.get_total_flops() == (2 + 5) * 2 * (2 * 4 * 5 * 6 * 8)


@pytest.mark.parametrize("width", [8, 4])
def test_an_exported_graph_runs_on_the_cpu(width):
    class Attention(torch.nn.Module):
        def forward(self, *inputs):
            return attend(*inputs, is_causal=True).flatten(2)

    inputs = [x.requires_grad_() for x in inputs_of(width)]
    exported = torch.export.export(Attention(), tuple(x.to("tpu") for x in inputs))
    expected = Attention()(*inputs)
    fused = {torch.ops.aten.scaled_dot_product_attention.default: None}
    table = {op: f for op, f in torch.export.default_decompositions().items() if op in fused}
    for program in (exported, exported.run_decompositions(table)):
        actual = program.module()(*inputs)
        torch.testing.assert_close(
            *(
                (y, torch.autograd.grad(y.sum(), inputs, retain_graph=True))
                for y in (actual, expected)
            )
        )


@pytest.mark.parametrize(
    ("backend", "is_fused"),
    [
        (SDPBackend.MATH, False),
        (SDPBackend.FLASH_ATTENTION, True),
        (SDPBackend.CUDNN_ATTENTION, True),
    ],
)
@pytest.mark.usefixtures("unpadded")
def test_any_fused_backend_means_ours(backend, is_fused):
    inputs = inputs_of()
    with sdpa_kernel(backend), torch.tpu.capture_programs() as programs:
        output = attend(*(x.to("tpu") for x in inputs)).cpu()
    assert any("attention" in rule for p in programs for rule in p.rules) == is_fused
    torch.testing.assert_close(output, attend(*inputs))
