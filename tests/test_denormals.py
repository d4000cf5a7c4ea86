"""Ops that only compare or choose tell a denormal from zero, though XLA's arithmetic does not."""

import math

import pytest
import torch
import torch.nn.functional as F
from parity import assert_matches_cpu

EXACT = {"rtol": 0, "atol": 0}
DTYPES = [
    torch.float32,
    *(pytest.param(d, marks=pytest.mark.slow) for d in (torch.bfloat16, torch.float64)),
]


def denormals(dtype, count):
    """Return zeros, denormals and the least normal numbers, with many ties."""
    return torch.randint(-6, 7, (count,)).to(dtype) * (torch.finfo(dtype).tiny / 4)


def comparisons(x, y):
    tests = [x == y, x != y, x < y, x <= y, x > y, x >= y, x > 0, x == 0, torch.isin(x, y[:2])]
    tests += [x.logical_not(), x.logical_and(y), x.logical_or(y), x.logical_xor(y)]
    choices = [x.maximum(y), x.minimum(y), x.fmax(y), x.fmin(y), x.clamp(min=0), x.clamp(y, y)]
    return tests, choices, x.bool(), x.sign(), x.relu(), F.hardtanh(x, 0), x.heaviside(y)


def reductions(x):
    rows = x.view(-1, 4)
    truths = rows.any(1), rows.all(1), rows.count_nonzero(1), rows.nonzero()
    extremes = rows.max(1), rows.min(1), rows.aminmax(dim=0), rows.argmax(1), x.max(), x.min()
    return truths, extremes, rows.cummax(1), rows.cummin(1)


def orders(x):
    ascending = x.sort(stable=True)
    tops = x.topk(20).values, x.topk(20, largest=False).values
    ranks = x.median(), x.kthvalue(20).values, x.mode().values
    places = torch.searchsorted(ascending.values, x), torch.bucketize(x, x.unique(), right=True)
    return ascending, x.argsort(descending=True, stable=True), tops, ranks, places


@pytest.mark.parametrize("dtype", DTYPES)
def test_denormals_compare_and_sort(dtype):
    x, y = denormals(dtype, 128).view(2, 64)
    assert_matches_cpu(lambda x, y: (comparisons(x, y), reductions(x), orders(x)), x, y, **EXACT)


def test_optimised_code_keeps_denormals_too():
    x, y = denormals(torch.float32, 1 << 15).view(2, -1)
    assert_matches_cpu(
        lambda x, y: (comparisons(x, y), x.count_nonzero(), x.argmax()), x, y, **EXACT
    )


def test_nan_stays_unordered():
    x = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0, -0.0, 1e-40, -1]).repeat(8)
    y = x.view(8, 8).T.flatten()
    assert_matches_cpu(lambda x, y: (comparisons(x, y), reductions(y)), x, y, **EXACT)
    assert_matches_cpu(lambda x: x.sort(stable=True).indices, x)


@pytest.mark.parametrize("choose", [torch.maximum, torch.minimum, torch.fmax, torch.fmin])
def test_of_two_zeros_the_first_is_chosen(choose):
    zeros = torch.tensor([0.0, -0.0]).to("tpu")
    assert choose(zeros, -zeros).signbit().tolist() == [False, True]
