"""Ops at huge, tiny and special values. `python -m conformance.edges.values` tries them all."""

import math
import platform

import pytest
import torch
from parity import assert_matches_cpu
from torch import special

from conformance.edges import pointwise, values
from conformance.edges.scoring import score

SWEPT = {
    torch.complex64: "exp log sqrt sin cosh tanh acos atanh sigmoid reciprocal",
    torch.float32: "sinh erfc erfinv special.bessel_j1 special.airy_ai softmax",
    torch.float64: "cosh",
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, dtype) for dtype, names in SWEPT.items() for name in names.split()],
    ids=str,
)
def test_a_sample_of_the_sweep(name, dtype):
    assert values.check(name, dtype) == []


@pytest.mark.parametrize(
    ("right", "wrong", "dtype"),
    [
        (torch.expm1, lambda x: x.exp() - 1, torch.float32),
        (torch.neg, lambda x: 0 - x, torch.float32),
        (torch.abs, lambda x: x.square().sqrt(), torch.float64),
        (torch.sin, lambda z: ((z * 1j).exp() - (z * -1j).exp()) / 2j, torch.complex64),
    ],
    ids=["cancellation", "the sign of zero", "overflow", "a lost part"],
)
def test_the_sweep_finds_a_careless_formula(right, wrong, dtype):
    formula = pointwise.Formula(lambda x: wrong(x) if x.is_tpu else right(x), 1)
    assert pointwise.check(formula, dtype)


def test_a_score_allows_a_flushed_denormal_and_nothing_larger():
    def zero_for(number):
        exact = torch.tensor([number], dtype=torch.float64)
        return score(torch.zeros(1), exact.float(), exact)

    assert zero_for(1e-38) == 0
    assert zero_for(2e-38) > 1


def test_a_complex_step_gives_derivatives():
    names = "sin cos tan sinh cosh tanh asin atan asinh exp expm1 log log1p sqrt rsqrt sigmoid"
    functions = [getattr(torch, name) for name in names.split()] + [lambda z: z**z, lambda z: 1 / z]
    x, step = torch.tensor([0.3, 0.77], dtype=torch.float64, requires_grad=True), 1e-20
    z = (x.detach() + step * 1j).to("tpu")
    stepped = torch.stack([function(z).imag for function in functions]).cpu() / step
    slopes = [torch.autograd.grad(function(x).sum(), x)[0] for function in functions]
    torch.testing.assert_close(stepped, torch.stack(slopes), rtol=1e-14, atol=0)


def test_a_complex_power_is_finite_although_its_factors_are_not():
    base, exponent = torch.tensor([3 - 4j, -2 + 1j]), torch.tensor([-60 + 100j, 150 + 45j])
    assert_matches_cpu(torch.pow, base, exponent, rtol=1e-4, atol=0)


def test_a_part_stays_zero_when_the_other_overflows():
    z = torch.tensor([100 + 0j], device="tpu")
    for result in (z.cosh(), z.sinh(), z.exp()):
        assert torch.view_as_real(result).tolist() == [[math.inf, 0]]


def test_a_number_times_its_conjugate_is_real():
    z = torch.randn(100, dtype=torch.complex64).to("tpu")
    assert not (z * z.conj()).imag.any()


def test_waves_far_from_zero_have_the_phase_of_the_cpu():
    def waves(x):
        return special.bessel_j0(x), special.bessel_y1(x), special.airy_ai(x / -1000)

    assert_matches_cpu(waves, torch.linspace(1e5, 1e6, 50), rtol=0, atol=2e-7)


@pytest.mark.parametrize("kind", "tuvw")
def test_chebyshev_polynomials_of_a_high_degree(kind):
    function = getattr(special, f"chebyshev_polynomial_{kind}")
    x = torch.linspace(-0.99, 0.99, 200)
    ours, cpus = function(x.to("tpu"), 500).cpu(), function(x, 500)
    assert score(ours, cpus, function(x.double(), 500), pooled=True) <= 1
    # The rest are where the C library's arccosine is not the nearest float.
    assert torch.isclose(ours, cpus, rtol=1e-6, atol=0).sum() > 160


def test_log_gamma_keeps_its_digits_beside_its_zeros():
    x = torch.tensor([[1.0], [2.0]]) + torch.tensor([-1e-3, -1e-6, 0, 1e-6, 1e-3])
    assert_matches_cpu(torch.lgamma, x, rtol=1e-6, atol=0)


def test_the_upper_incomplete_gamma_of_a_tiny_shape():
    """It tends to the shape times the exponential integral of x."""
    shapes = torch.tensor([1e-30, 1e-20, 1e-8])
    ours = torch.igammac(shapes.to("tpu"), torch.full([3], 0.5, device="tpu")).cpu()
    torch.testing.assert_close(ours, shapes * 0.55977359, rtol=2e-6, atol=0)


def test_polygamma_far_below_zero_takes_no_step_for_each_pole():
    far, near = (torch.tensor([x], dtype=torch.float64) for x in (-1e12 - 0.25, -1e4 - 0.25))
    torch.testing.assert_close(far.to("tpu").polygamma(3).cpu(), near.polygamma(3))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the CPU's casts are those of x86")
def test_floats_that_no_integer_holds_cast_as_on_the_cpu():
    x = torch.tensor([math.nan, math.inf, -math.inf, 3e9, -3e9, 1e19, -1e19, 1e30, -1.5])
    dtypes = [torch.uint8, torch.int16, torch.int32, torch.int64, torch.uint64]
    assert_matches_cpu(lambda x: [y.to(d) for y in (x, x.double(), x.half()) for d in dtypes], x)
