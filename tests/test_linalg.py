"""Linear algebra beyond OpInfo: other dtypes, and large, singular and badly scaled input."""

import pytest
import torch
from parity import assert_matches_cpu, assert_raises_as_cpu
from torch import linalg

WIDE = [torch.float64, torch.complex64, torch.complex128]


def tolerance(dtype):
    bound = 1000 * torch.finfo(dtype).eps
    return {"rtol": bound, "atol": bound}


@pytest.mark.parametrize("dtype", WIDE)
def test_factorisations_in_other_dtypes(dtype):
    def factor(a, b):
        positive = a @ a.mH
        u, values, vh = linalg.svd(b, full_matrices=False)
        spectrum, vectors = linalg.eigh(a, UPLO="U")
        return (
            linalg.lu(b),
            linalg.qr(b, mode="complete"),
            linalg.slogdet(a),
            linalg.solve(a, b.mT, left=False),
            torch.cholesky_solve(b, linalg.cholesky(positive, upper=True), upper=True),
            torch.ormqr(*torch.geqrf(b), a, left=False),
            (values, u @ vh),
            (spectrum, (vectors * spectrum) @ vectors.mH),
            linalg.matrix_exp(a / 4),
        )

    a, b = torch.randn(5, 5, dtype=dtype) + 4 * torch.eye(5), torch.randn(5, 3, dtype=dtype)
    assert_matches_cpu(factor, a, b, **tolerance(dtype))


def test_lu_of_several_panels():
    assert_matches_cpu(linalg.lu_factor, torch.randn(2, 150, 140, dtype=torch.float64))


def test_info_names_the_failing_step():
    diagonals = torch.tensor([[1.0, 2, 3, 4], [1, 2, -1, 4], [0, 1, 1, 1], [1, 1, 1, 0]])
    assert_matches_cpu(
        lambda a: (linalg.cholesky_ex(a).info, linalg.lu_factor_ex(a), linalg.det(a)),
        torch.diag_embed(diagonals),
    )


@pytest.mark.parametrize("function", [linalg.cholesky, linalg.inv, linalg.lu_factor])
def test_singular_matrices_raise(function):
    assert_raises_as_cpu(function, torch.ones(3, 3))


def test_check_errors_raises_with_the_details():
    a = torch.eye(3, device="tpu")
    linalg.cholesky_ex(a, check_errors=True)
    a[1, 1] = -1
    with pytest.raises(linalg.LinAlgError, match="minor of order 2"):
        linalg.cholesky_ex(a, check_errors=True)


@pytest.mark.parametrize("upper", [False, True])
def test_singular_triangular_system_is_not_finite(upper):
    def solve(a, b):
        return linalg.solve_triangular(a, b, upper=upper).isfinite().all()

    assert_matches_cpu(solve, torch.tensor([[1.0, 2, 3], [4, 0, 5], [6, 7, 8]]), torch.randn(3, 2))


def test_pivots_out_of_range_raise():
    pivots = torch.tensor([1, 3], dtype=torch.int32, device="tpu")
    with pytest.raises(RuntimeError, match="pivots must be"):
        torch.lu_unpack(torch.eye(2, device="tpu"), pivots)[0].cpu()


def test_svd_of_nan_raises():
    with pytest.raises(linalg.LinAlgError, match="non-finite"):
        linalg.svdvals(torch.full((2, 2), torch.nan, device="tpu")).cpu()


def test_svd_of_deficient_rank_has_orthonormal_vectors():
    def decompose(a):
        u, values, vh = linalg.svd(a)
        return values, u.mT @ u, vh @ vh.mT, (u * values.unsqueeze(-2)) @ vh, linalg.matrix_rank(a)

    low_rank = torch.randn(41, 3) @ torch.randn(3, 41)
    a = torch.stack([low_rank, torch.zeros(41, 41), torch.ones(41, 41), torch.randn(41, 41)])
    assert_matches_cpu(decompose, a, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_squares_do_not_overflow(scale):
    def spectra(a):
        return [x / scale for x in (linalg.svdvals(a), linalg.eigvalsh(a), linalg.qr(a).R)]

    assert_matches_cpu(spectra, torch.randn(4, 4) * scale)


@pytest.mark.parametrize("length", [1, 7, 67, 360])
def test_double_precision_fft(length):
    def transform(x):
        spectrum = torch.fft.rfft2(x)
        return spectrum, torch.fft.irfft2(spectrum, x.shape), torch.fft.fft(x * 1j, norm="ortho")

    assert_matches_cpu(transform, torch.randn(3, length, dtype=torch.float64), rtol=0, atol=1e-12)


def test_int_mm_accumulates_in_32_bits():
    a, b = torch.randint(-128, 128, (2, 32, 32), dtype=torch.int8)
    assert_matches_cpu(torch._int_mm, a, b)


@pytest.mark.parametrize(
    "function",
    [lambda z: torch.fft.fft(z).abs().sum(), lambda z: (z.outer(z).exp() @ z.sin()).dot(z).abs()],
    ids=["spectrum", "products"],
)
def test_gradcheck_gets_the_same_bits_from_each_backward_pass(function):
    for z in torch.randn(4, 3, dtype=torch.complex128):
        assert torch.autograd.gradcheck(function, z.tpu().requires_grad_())


@pytest.mark.usefixtures("first_sizes")
def test_a_gaussian_process_that_gains_a_point_in_each_round_stops_compiling():
    def fit(x):
        scale = x.new_ones((), requires_grad=True)
        kernel = (-scale * torch.cdist(x, x).square()).exp() + torch.eye(len(x), device=x.device)
        factor = linalg.cholesky(kernel)
        evidence = (x * torch.cholesky_solve(x, factor)).sum() + factor.diagonal().log().sum()
        spectra = linalg.eigvalsh(kernel.detach()), linalg.svdvals(kernel.detach())
        return torch.autograd.grad(evidence, scale), spectra, linalg.solve(kernel.detach(), x)

    points = torch.randn(60, 2, dtype=torch.float64)
    for count in range(33, 60):
        if count == 50:
            torch.tpu.reset_stats()
        assert_matches_cpu(fit, points[:count])
    assert torch.tpu.stats()["compiles"] == 0
