"""Long sums keep their digits, and variances and norms keep their range."""

import pytest
import torch
import torch.nn.functional as F
from parity import assert_matches_cpu

from conformance.edges.reductions import cases

EXACT = {"rtol": 0, "atol": 0}
CASES = {str(case): case for case in cases()}


@pytest.fixture(autouse=True)
def exact_sizes():
    with torch.tpu.padding(torch.tpu.Padding.OFF):
        yield


@pytest.mark.parametrize(
    "name",
    [
        "sum/whole/equal/float32",
        "sum/columns/equal/float32",
        "mean/rows/equal/float32",
        "mv/rows/uniform/float32",
        "vector by matrix/columns/equal/float32",
        "einsum/middle/equal/float32",
        "bmm/middle/uniform/bfloat16",
        "complex vdot/flat/uniform/float32",
        "cumprod/whole/uniform/float32",
        "logcumsumexp/rows/uniform/float32",
        "std_mean/middle/equal/float32",
        "std/middle/huge/float32",
        "var/middle/offset/float32",
        "foreach norm/middle/tiny/float32",
        "cdist by matmul/middle/tiny/float32",
        "norm of order 3/middle/tiny/float32",
        "running statistics/middle/large/float32",
        "batch_norm/middle/tiny/float32",
        "layer_norm with no eps/middle/tiny/float32",
    ],
)
def test_a_reduction_loses_little_more_than_the_cpus(name):
    assert CASES[name].score(200_003) <= 1


def test_a_dot_product_counts_past_the_last_odd_float():
    ones = torch.ones(20_000_000, device="tpu")
    assert ones.dot(ones).item() == 20_000_000


def test_sums_of_every_length_take_each_term_once():
    def sums(*arrays):
        return [[x.sum(dim) for dim in range(3)] for x in arrays]

    sizes = [(3, 83, 1), (2, 131, 7), (1, 37, 1031), (33, 3, 64), (1, 200_001, 3)]
    assert_matches_cpu(sums, *(torch.randint(-9, 10, size).float() for size in sizes), **EXACT)


def test_a_tiny_signal_is_standardised():
    assert_matches_cpu(
        lambda x: (x / x.std(), F.normalize(x * 10, dim=0, eps=0)),
        torch.randn(1000) * 1e-21,
        rtol=1e-4,
        atol=0,
    )


def test_huge_numbers_are_normalised():
    x = torch.randn(3, 4, 16)
    for normalise in (
        lambda x: F.layer_norm(x, (16,), eps=1e-12),
        lambda x: F.group_norm(x, 2, eps=1e-12),
    ):
        torch.testing.assert_close(normalise((x * 1e21).to("tpu")).cpu(), normalise(x))


def test_a_running_sum_keeps_a_small_term_between_large_ones():
    x = torch.tensor([[1e8, 1, -1e8], [3e38, 3e38, -3e38]])
    assert_matches_cpu(lambda x: x.cumsum(1), x, **EXACT)


@pytest.mark.parametrize("value", [2.0**24, -(2.0**24), 1e10])
def test_equal_values_too_large_to_widen_by_one_fall_in_the_cpus_bin(value):
    x = torch.full((5,), value)
    assert_matches_cpu(lambda x: (*torch.histogram(x, 10), x.histc(10)), x, **EXACT)
