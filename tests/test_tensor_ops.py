"""Reductions, sorting, indexing and factories, in the cases that OpInfo has no sample for."""

from math import inf, nan

import pytest
import torch
from parity import assert_matches_cpu, assert_raises_as_cpu
from torch import tensor

aten = torch.ops.aten
SPECIAL = tensor([1.0, -inf, 3.0, -nan, 3.0, inf, nan, 0.0])
GRID = torch.arange(24.0).view(2, 3, 4)

CASES = {
    "running extremes": (lambda x: (x.cummax(0), x.cummin(0)), SPECIAL),
    "logcumsumexp": (lambda x: x.logcumsumexp(0), tensor([-inf, -inf, 1, inf, inf, nan])),
    "medians": (lambda x: (x.median(0), x.nanmedian(), x.kthvalue(7).values), SPECIAL),
    "empty medians": (lambda x: (x.median(), x.long().median(), x.short().median()), torch.ones(0)),
    "topk": (lambda x: (x.topk(4).values, x.topk(7, largest=False).values), SPECIAL),
    "search among NaN": (
        lambda x: [torch.searchsorted(x.sort().values, x, right=r) for r in (False, True)],
        SPECIAL,
    ),
    "unique keeps each NaN": (lambda x: x.unique(return_counts=True), SPECIAL),
    "unique forms": (
        lambda x: (
            aten._unique(x, True, True),
            aten._unique2(x, True, False, True),
            aten.unique_dim_consecutive(x, 1),
            aten.unique_consecutive(x[0], False, False, 0),
        ),
        tensor([[2, 2, 1, 2], [0, 0, 5, 0]]),
    ),
    "kaiser_window": (
        lambda x: [
            torch.kaiser_window(*args, device=x.device)
            for args in [(0,), (1,), (8,), (7, False), (6, True, 3.5)]
        ],
        GRID,
    ),
    "_aminmax": (lambda x: (aten._aminmax(x), aten._aminmax.dim(x, 1)), GRID),
    "norm of one element": (torch.linalg.vector_norm, tensor([-1e30])),
    "any to uint8": (lambda x: torch.any(x, 0, out=x.new_empty(0, dtype=torch.uint8)), GRID),
    "integer mean rounds down": (
        lambda x, i: x.scatter_reduce(0, i, i, "mean"),
        tensor([-3, 5]),
        tensor([0]),
    ),
    "histogram of one number": (lambda x: x.histogram(4), tensor([3.0, 3.0])),
    "histc of one large number": (lambda x: x.histc(4), tensor([1e30, 1e30])),
    "histogram ignores NaN": (lambda x: (x.histc(3, 0, 3), x.histogram(3, range=(0, 3))), SPECIAL),
    "empty segments": (
        lambda x, n: [torch.segment_reduce(x, r, lengths=n) for r in ("mean", "max", "prod")],
        tensor([2.0, 3.0, 4.0]),
        tensor([2, 0, 1]),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_cpu(name):
    assert_matches_cpu(*CASES[name])


def test_segment_product_has_gradients_at_zeros():
    assert_matches_cpu(
        lambda x, n: torch.segment_reduce(x, "prod", lengths=n),
        tensor([2.0, 0.0, 4.0, 0.0, 0.0, 5.0, nan, 2.0]),
        tensor([3, 3, 2]),
        gradients=True,
    )


def test_bfloat16_scatters_round_where_the_cpu_does():
    def scatters(x, i):
        one, wide, rows = x.new_ones(1), x.new_ones(1, 4), x[:, None].repeat(1, 4)
        near_one = 1 + x.clamp(max=1) * 3 / 128
        return {
            "scatter_add": one.scatter_add(0, i, x),
            "scatter": one.scatter(0, i, x, reduce="add"),
            "scatter of a number": (one * 256).scatter(0, i, 1, reduce="add"),
            "mean": one.scatter_reduce(0, i, x, "mean"),
            "prod": one.scatter_reduce(0, i, near_one, "prod"),
            "index_reduce": wide.index_reduce(0, i, rows, "mean"),
            "index_add": one.index_add(0, i, x),
            "index_add of rows": wide.index_add(0, i, rows),
            "index_add with alpha": wide.index_add(0, i, rows, alpha=2),
            "index_put": one.index_put((i,), x, accumulate=True),
            "segments": torch.segment_reduce(x, "mean", lengths=i[:1] + len(x)),
        }

    x = tensor([256.0] + [1.0] * 40, dtype=torch.bfloat16)
    assert_matches_cpu(scatters, x, torch.zeros(41, dtype=torch.long), rtol=0, atol=0)


def test_indexing_follows_the_strides_of_its_operands():
    def strides(x, i):
        x = x.permute(2, 0, 1)
        return [y.stride() for y in (x[i[0]], x[:, i[0]], x[i.t()], x[i[0], :, i[1]], x[x > 3])]

    assert_matches_cpu(strides, GRID, tensor([[0, 1], [1, 1]]))


@pytest.mark.parametrize("bounds", [(-1, 1, 0.1), (1e6, 0, -1234.567), (2**24 - 3, 2**24 + 9, 1)])
def test_float32_range_survives_cancellation(bounds):
    actual = torch.arange(*bounds, dtype=torch.float32, device="tpu").cpu()
    expected = torch.arange(*bounds, dtype=torch.float64).float()
    torch.testing.assert_close(actual, expected, rtol=1.2e-7, atol=abs(bounds[0]) * 2**-34)


@pytest.mark.filterwarnings("ignore:torch.range is deprecated")
def test_ranges_count_exactly():
    assert_matches_cpu(
        lambda x: (
            torch.arange(0, 2**60 + 1, 2**58, device=x.device),
            torch.range(1, 4, 0.5, device=x.device),
        ),
        GRID,
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.kthvalue(5),
        lambda x: x.renorm(2, 0, -1),
        lambda x: x.histc(3, 2, 1),
        lambda x: torch.arange(0, 1, inf, device=x.device),
    ],
)
def test_bad_numbers_raise_at_the_call(function):
    assert_raises_as_cpu(function, GRID)


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda i: i.take(i), IndexError),
        (lambda i: i.put(i, i), IndexError),
        (lambda i: i.index_fill(0, i, 1), IndexError),
        (lambda i: i.scatter_reduce(0, i, i, "amax"), RuntimeError),
        (lambda i: i.masked_scatter(i != 0, i[:1]), RuntimeError),
        (lambda i: i.bincount(), RuntimeError),
        (lambda i: torch.repeat_interleave(i), RuntimeError),
        (lambda i: torch.repeat_interleave(i.abs(), output_size=2), RuntimeError),
        (lambda i: torch.searchsorted(i, i, sorter=i), RuntimeError),
        (lambda i: torch.segment_reduce(i.float(), "sum", lengths=i.abs()), RuntimeError),
        (lambda i: (i / 0).histc(), RuntimeError),
        (lambda i: torch._assert_async(i[0] > 0), RuntimeError),
    ],
)
def test_bad_data_raises_by_the_next_read(function, error):
    def run(device):
        result = function(tensor([-1, 7], device=device))
        torch.tpu.synchronize()
        return result

    for device in ("cpu", "tpu"):
        with pytest.raises(error) as raised:
            run(device)
        assert "TORCH_TPU_FALLBACK" not in str(raised.value)


def test_a_true_assertion_is_silent_and_a_false_one_gives_its_message():
    torch._assert_async(tensor(2, device="tpu"))
    torch.tpu.synchronize()
    torch._assert_async(tensor(0, device="tpu"), "the loss diverged")
    with pytest.raises(RuntimeError, match="the loss diverged"):
        torch.tpu.synchronize()


@pytest.mark.parametrize("bounds", [(0, 3), (0, 0), (-2, 9)])
def test_histc_takes_integers_as_cuda_does(bounds):
    x = torch.tensor([0, 3, 3, 1, 2, 7, -1], dtype=torch.int32)
    expected = x.double().histc(4, *bounds).int()
    torch.testing.assert_close(x.tpu().histc(4, *bounds).cpu(), expected)
