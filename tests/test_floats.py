"""Each op's result is rounded, no two ops are merged, and moving data keeps its bits."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from parity import assert_matches_cpu

EXACT = {"rtol": 0, "atol": 0}


def test_a_masked_row_of_scaled_scores_has_a_uniform_softmax():
    scores = torch.randn(4, 6)
    scores[0] = -1e20
    assert (scores.to("tpu") * 0.37).softmax(-1)[0].tolist() == pytest.approx([1 / 6] * 6)
    assert_matches_cpu(lambda x: (x * 0.37).softmax(-1), scores)


def test_all_users_of_a_product_see_one_value():
    scaled = torch.randn(64, 100).to("tpu") * 0.37
    spread = (scaled - scaled.amin(1, keepdim=True)).sqrt()
    del scaled
    assert spread.amin(1).tolist() == [0] * 64


def test_attention_takes_large_scores():
    query = torch.randn(1, 2, 8, 12) * 1e5
    assert_matches_cpu(lambda q: F.scaled_dot_product_attention(q, q, q), query)


def test_two_divisions_do_not_become_one():
    a, b = torch.tensor([1e-30, 1e30]), torch.tensor([1e-25, 1e25])
    assert_matches_cpu(lambda a, b: (a / b / b, a / (a / b)), a, b, **EXACT)


def test_a_masked_row_over_its_sum_has_a_gradient_of_zero():
    def normalised(weights, mask):
        kept = weights * mask.detach()
        return (kept / (kept.sum(1, keepdim=True) + 1e-20)).square().sum()

    weights, mask = torch.tensor([[2.0, 5.0], [1.0, 3.0]]), torch.tensor([[0.0], [1.0]])
    assert_matches_cpu(normalised, weights, mask, gradients=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.exp().log(),
        lambda x: (-x).pow(1.5).log(),
        lambda x: x.exp() * (-x).exp(),
        lambda x: x.exp() / x.exp(),
        lambda x: (x * x).sqrt(),
        lambda x: (-x).rsqrt().square(),
        lambda x: (x > 1e10) * x.exp(),
        lambda x: (x * 1e30) * 1e-30,
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_overflow_or_a_nan_on_the_way_stays(function, dtype):
    assert_matches_cpu(function, torch.tensor([200.0, 1.0, 1e25], dtype=dtype))


def test_a_compiled_graph_divides_by_its_constants():
    multiples = (torch.arange(1.0, 9.0) * 41).to("tpu")
    assert torch.compile(lambda x: (x / 41).floor())(multiples).tolist() == list(range(1, 9))


def test_adding_zeros_turns_a_negative_zero_positive():
    assert_matches_cpu(lambda x: (x + torch.zeros_like(x)).signbit(), torch.tensor([-0.0]))


STEPS = [
    lambda x, y: x + y,
    lambda x, y: y - x,
    lambda x, y: x * y,
    lambda x, y: x / y,
    lambda x, y: y / x,
    lambda x, y: x + 0.1,
    lambda x, y: x * 0.37,
    lambda x, y: x / 41,
    lambda x, y: -x.flip(0),
    lambda x, y: torch.where(y > 0, x, y),
]


def all_pairs_of_steps(x, y):
    return torch.stack([then(first(x, y), y) for first, then in itertools.product(STEPS, STEPS)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("wrap", [lambda f: f, torch.compile], ids=["eager", "compiled"])
def test_any_two_exact_ops_give_the_bits_of_the_cpu(wrap, dtype):
    x, y = torch.randn(2, 67, dtype=dtype)
    actual = wrap(all_pairs_of_steps)(x.to("tpu"), y.to("tpu"))
    torch.testing.assert_close(actual.cpu(), all_pairs_of_steps(x, y), **EXACT)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_gelu_is_zero_far_below_zero(approximate, dtype):
    x = torch.tensor([-1e4, -1e6, -1e9, 1e9], dtype=dtype)
    assert F.gelu(x.to("tpu"), approximate=approximate).tolist() == [0, 0, 0, 1e9]
    assert_matches_cpu(lambda x: F.gelu(x, approximate=approximate), x, gradients=True)


def test_gelu_keeps_a_huge_operand():
    x = torch.tensor([3e38, torch.inf])
    assert torch.equal(F.gelu(x.to("tpu")).cpu(), x)


def test_saturating_functions_reach_their_limits():
    x = torch.tensor([-math.inf, -1e30, -200, 200, 1e30, math.inf])
    assert_matches_cpu(lambda x: (x.erf(), x.erfc(), x.tanh(), x.sigmoid()), x, **EXACT)


def test_a_write_through_a_bfloat16_view_leaves_the_other_bits():
    packed = torch.tensor([0, 0x7F81, -1, 7], dtype=torch.int16).to("tpu")
    packed.view(torch.bfloat16)[:1].fill_(1)
    assert packed.tolist() == [0x3F80, 0x7F81, -1, 7]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e5m2, torch.float32])
def test_moving_data_keeps_every_nan(dtype):
    def moved(raw, order, mask):
        x = raw.view(dtype)
        written = x.clone().index_put_([order[:3]], x[5:8].clone())
        results = [x.t().contiguous(), torch.cat([x, x], 1), x[order], x.roll(3, 0), x[::3].clone()]
        results += [written, torch.where(mask, x, x.t()), F.pad(x, (1, 1)), x.repeat(2, 1)]
        results += [x.flip(0)]
        return [result.view(torch.uint8) for result in results]

    raw = torch.randint(256, (32, 32 * dtype.itemsize), dtype=torch.uint8)
    raw[::2] |= torch.full((32,), math.inf).to(dtype).view(torch.uint8)
    assert_matches_cpu(moved, raw, torch.randperm(32), torch.rand(32, 32) > 0.5)


def test_tied_values_of_topk_come_with_their_own_indices():
    x = torch.tensor([1.0, 3.0, -math.nan, 3.0, 3.0, 0.0])
    values, indices = (part.cpu() for part in x.to("tpu").topk(3))
    assert len(set(indices.tolist())) == 3
    assert torch.equal(values.view(torch.int32), x[indices].view(torch.int32))
    torch.testing.assert_close(values, x.topk(3).values, equal_nan=True)


def test_an_integer_that_became_bfloat16_keeps_its_sign():
    def summed(counts):
        x = counts.bfloat16()
        return x.copysign(x).float().sum(0)

    assert_matches_cpu(summed, torch.randint(-8, 8, (33, 17), dtype=torch.int32), **EXACT)


@pytest.mark.parametrize("padding", [torch.tpu.Padding.OFF, torch.tpu.Padding.FORCE])
def test_a_batched_bfloat16_matmul_takes_a_transposed_left_operand(padding):
    x, y = torch.randint(-3, 3, (2, 9, 17, 5)).bfloat16()
    with torch.tpu.padding(padding):
        assert_matches_cpu(lambda x, y: x.mT @ y, x, y, **EXACT)


def test_zeros_that_a_slice_was_written_into_still_count_in_a_sum():
    def signs(x):
        row = torch.zeros_like(x)
        row[1] = x[0]
        return (x + row).signbit()

    assert_matches_cpu(signs, torch.full((3, 3), -0.0))
