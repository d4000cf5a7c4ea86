import itertools
import math

import pytest
import torch
from parity import assert_matches_cpu

EXACT = {"rtol": 0, "atol": 0}
DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
]


@pytest.mark.parametrize("dtype", DTYPES)
def test_promotion_with_tensors_scalars_and_numbers(dtype):
    # A narrow float and a complex scalar give a 32-bit complex type, which the CPU barely has.
    is_narrow = dtype in (torch.float16, torch.bfloat16)
    others = [d for d in DTYPES if not (is_narrow and d.is_complex)]

    def products(x, vectors):
        operands = [
            *vectors,
            *(v[1] for v in vectors),
            *(v[1].cpu() for v in vectors),
            True,
            3,
            0.5,
        ]
        return [x * operand for operand in operands]

    vectors = [torch.tensor([0, 3, 100]).to(other) for other in others]
    assert_matches_cpu(products, torch.tensor([1, 0, 5]).to(dtype), vectors)


@pytest.mark.filterwarnings("ignore:Casting complex")
def test_casts_between_all_dtypes():
    sources = [torch.tensor([0, 1, 2.75, 100]).to(dtype) for dtype in DTYPES]
    assert_matches_cpu(
        lambda xs: [x.to(dtype) for x, dtype in itertools.product(xs, DTYPES)], sources, **EXACT
    )


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2]
)
def test_a_round_trip_through_a_narrow_float_rounds(dtype):
    assert_matches_cpu(lambda x: x.to(dtype).float() - x, torch.randn(64) * 20, **EXACT)


def test_integers_keep_all_64_bits():
    def arithmetic(a, b):
        quotients = a // b, a.div(b, rounding_mode="trunc"), a % b, a.fmod(b), a // -7
        return *quotients, a + (2**53 + 1), a.sum(), a[None] @ b[:, None], a > 2**61

    a = torch.tensor([2**61 + 1, -(2**61) - 1, 7, -7, 0])
    assert_matches_cpu(arithmetic, a, torch.tensor([3, 3, -2, -2, 5]))


def test_float64_keeps_its_precision():
    x = 1 + torch.arange(4, dtype=torch.float64) * 2.0**-40
    assert_matches_cpu(lambda x: (x * (1 + 2.0**-45) > x, x.sum() - 4, x + 2.0**-50), x, **EXACT)


@pytest.mark.parametrize("nan", [math.nan, -math.nan])
@pytest.mark.parametrize("size", [5, 300])
def test_nan_wins_reductions_and_sorts_last(nan, size):
    def extremes(x):
        reduced = x.max(), x.min(), x.amax(1), x.min(1), x.argmax(1), x.argmin(1)
        return *reduced, x.relu(), x.clamp(-1, 1), x.minimum(x.flip(0)), x.sort(1), x.topk(2)

    x = torch.randn(3, size)
    x[0, 1], x[0, 3], x[2, 0] = nan, math.inf, nan
    assert_matches_cpu(extremes, x)


def test_signed_zeros_survive():
    def signs(x):
        return [1 / y for y in (x, -x, x * 1.0, x.abs(), x.clone(), x.sqrt(), x.trunc(), x / 3)]

    assert_matches_cpu(signs, torch.tensor([0.0, -0.0]))


def test_empty_and_zero_dimensional_tensors():
    def corners(empty, scalar):
        of_empty = empty + scalar, empty.sum(0), empty.t() @ empty, empty.softmax(1), empty.mean()
        return *of_empty, scalar.sum(0), scalar.softmax(0), scalar.argmax(), scalar[None]

    assert_matches_cpu(corners, torch.ones(0, 3), torch.tensor(2.0))


def test_a_mask_costs_one_read_for_its_size():
    x = torch.randn(4, 5).to("tpu")
    for select in (lambda: x[x > 0], lambda: (x > 0).nonzero(), lambda: x.long().unique()):
        torch.tpu.reset_stats()
        select()
        assert torch.tpu.stats()["host_reads"] == 1
    for bound in (-9, 0, 9):
        assert_matches_cpu(lambda x, b=bound: (x[x > b].sum(), (x > b).nonzero()), x.cpu())
