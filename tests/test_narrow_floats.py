"""In 16 bits, numbers and gradients are rounded where the CPU rounds them."""

import math

import pytest
import torch
import torch.nn.functional as F
from parity import assert_matches_cpu

EXACT = {"rtol": 0, "atol": 0}
aten = torch.ops.aten
narrow = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


@narrow
def test_a_whole_turn_wraps_to_zero(dtype):
    angles = torch.tensor([2 * math.pi, 4 * math.pi], dtype=dtype).to("tpu")
    assert (angles % (2 * math.pi)).tolist() == angles.fmod(2 * math.pi).tolist() == [0, 0]


@narrow
def test_only_a_factor_or_a_divisor_keeps_all_its_digits(dtype):
    def with_number(x, y, lone):
        n = 0.3001
        rounded = [x + n, n - x, x % n, x + lone, lone * x, x.add(y, alpha=n), x.lerp(y, lone)]
        whole = [x * n, x / n, x // n, x * lone, x.div(n, rounding_mode="trunc")]
        return rounded, whole, x > n, x.clamp(max=n), F.threshold(x, n, 5)

    x, y = (torch.randn(2, 256) * 30).to(dtype)
    x[::7] = 0.3001
    assert_matches_cpu(with_number, x, y, torch.tensor(0.3001), **EXACT)


@narrow
def test_the_gradient_of_mish_is_rounded_once(dtype):
    x = torch.tensor([-1.25, -1.1875, -1.125], dtype=dtype)
    assert_matches_cpu(F.mish, x, gradients=True, rtol=torch.finfo(dtype).eps, atol=0)


@narrow
def test_gradients_round_their_steps_as_the_cpu_does(dtype):
    def gradients(grad, x, y):
        gates = aten.glu_backward(grad, torch.cat([x, y]), 0), aten.sigmoid_backward(grad, x)
        return gates, aten.mse_loss_backward(grad[0], x, y, 1), aten.logit_backward(grad, x / 20)

    assert_matches_cpu(gradients, *(torch.randn(3, 192) * 4).to(dtype), **EXACT)
