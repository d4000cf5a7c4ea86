"""Elementwise ops at values, and in forms, that OpInfo's samples do not reach."""

import math

import pytest
import torch
import torch.nn.functional as F
from parity import assert_matches_cpu, assert_raises_as_cpu
from torch import special

EDGES = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, 1, -1, 2.5, -1e-20, 21, 1000])


def test_casts_wrap_and_saturate():
    floats = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
    assert_matches_cpu(lambda x: [x.to(d).float() for d in floats], EDGES, rtol=0, atol=0)
    integers = [torch.uint8, torch.int8, torch.int16]
    assert_matches_cpu(lambda x: [x.to(d) for d in integers], torch.tensor([-3.5, 300.2, 7e4]))


def test_logarithms_of_whole_powers_are_whole():
    def logarithms(twos, tens):
        return twos.log2(), tens.log10()

    exponents = torch.arange(11.0)
    assert_matches_cpu(logarithms, 8**exponents, 10**exponents, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["asin", "acos", "atan", "asinh", "acosh", "atanh"])
def test_sign_of_zero_picks_the_side_of_a_branch_cut(name):
    parts = torch.tensor([0.0, -0.0, 0.5, -2.5, 3])
    assert_matches_cpu(getattr(torch, name), torch.complex(parts[:, None], parts))


def test_clamping_keeps_the_sign_of_a_zero_at_the_bound():
    def apply(x):
        bounded = x.relu(), x.clamp(0, 1), x.clamp_min(0), x.clamp_max(-0.0), F.relu6(x)
        return [y.reciprocal() for y in bounded]

    assert_matches_cpu(apply, torch.tensor([0.0, -0.0, math.nan, -1, 2]))


def test_a_tensor_as_a_foreach_factor_is_not_ignored():
    x = torch.tensor([1.0, 2.0]).tpu()
    assert torch._foreach_addcmul([x], [x], [x], torch.tensor(3.0).tpu())[0].tolist() == [4, 14]


def test_a_least_common_multiple_wraps_as_on_the_cpu():
    assert_matches_cpu(torch.lcm, *torch.tensor([[-127, 100, 0], [2, 3, 5]], dtype=torch.int8))


def test_ops_on_bits_are_exact():
    def apply(x, y, n):
        return x.frexp(), x.nextafter(y), x.copysign(y).signbit(), y.ldexp(n)

    x = torch.cat([EDGES, torch.tensor([1e-42])])[:, None]
    assert_matches_cpu(apply, x, EDGES, torch.tensor([[-3], [150]]), rtol=0, atol=0)


@pytest.mark.parametrize("function", [torch.igamma, torch.igammac, special.zeta, torch.hypot])
def test_binary_functions_at_their_edges(function):
    assert_matches_cpu(function, EDGES[:, None], EDGES, rtol=1e-4, atol=1e-6)


def test_incomplete_gamma_of_large_shapes():
    shapes = torch.tensor([[300.0], [5e4], [1e8]], dtype=torch.float64)
    x = shapes + shapes.sqrt() * torch.linspace(-3, 3, 7)
    assert_matches_cpu(torch.igamma, shapes, x, rtol=1e-7, atol=1e-9)


def test_approximations_reach_double_precision():
    functions = [special.i1e, special.scaled_modified_bessel_k0, special.erfcx]

    def apply(x):
        return [f(x) for f in functions], special.ndtri((-x).exp())

    x = torch.logspace(-3, 2.8, 40, dtype=torch.float64)
    assert_matches_cpu(apply, x, rtol=1e-12, atol=0)


@pytest.mark.parametrize(("kind", "size"), [(0, (3, 3)), (1, (2, 3)), (2, (2, 4, 3, 3))])
def test_masked_softmax(kind, size):
    mask = torch.rand(size) < 0.5
    mask[..., 0] = False

    def apply(x, mask):
        return torch._masked_softmax(x, mask, 3, kind)

    assert_matches_cpu(apply, torch.randn(2, 4, 3, 3), mask, gradients=kind == 2)


def test_safe_softmax_of_a_hidden_row_is_zero():
    x = torch.tensor([[-math.inf, -math.inf], [-math.inf, 1.0], [2.0, 3.0]])
    assert_matches_cpu(lambda x: torch._safe_softmax(x, 1), x)


@pytest.mark.parametrize(("value", "dtype"), [(300, torch.int8), (1e6, torch.half)])
def test_fill_value_that_overflows_raises(value, dtype):
    x = torch.ones(2, dtype=dtype, device="tpu")
    assert x.masked_fill(x > 0, torch.tensor(type(value)(5), device="tpu")).tolist() == [5, 5]
    with pytest.raises(RuntimeError, match="without overflow"):
        x.masked_fill(x > 0, torch.tensor(value, device="tpu")).cpu()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32])
def test_a_bound_beyond_an_integer_dtype_binds_nothing_or_raises(dtype):
    x, far = torch.tensor([0, 9, 127], dtype=dtype), 2**40
    assert_matches_cpu(lambda x: (x.clamp(-2, far), x.clamp_min(-far), x.clamp_max(300)), x)
    assert_raises_as_cpu(lambda x: x.clamp(max=-far), x)
    assert_raises_as_cpu(lambda x: x.clamp_min(far), x)


def test_zero_to_a_complex_power_is_zero():
    assert_matches_cpu(lambda x: x ** (0.9 + 0.1j), torch.tensor([0, 1 + 1j]))


def test_the_angle_of_denormals_is_that_of_zeros():
    tiny = torch.tensor([1e-40, -1e-40])
    assert torch.equal(torch.atan2(*[tiny.to("tpu")] * 2).cpu(), torch.atan2(tiny * 0, tiny * 0))
