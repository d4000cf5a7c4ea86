"""Scores a result by its error from float64, against the CPU's error.

A score is our error over the error that is allowed, so a result passes with a score of at most 1.
Each part of a complex number is scored alone, since a tiny part may be the one that matters.
"""

import torch
from torch import Tensor

# We may lose this many times what the CPU loses.
TIMES_THE_CPU = 2
# Where the CPU happens to be exact, we may still be this many machine epsilons off.
EPSILONS = 4


def parts(values: Tensor) -> Tensor:
    """Return the values on the CPU, with a last dimension for the parts of complex numbers."""
    values = values.detach().cpu().resolve_conj().resolve_neg()
    return torch.view_as_real(values) if values.is_complex() else values


def widened(values: Tensor) -> Tensor:
    """Return floats as float64, and complex numbers as complex128. Other dtypes are exact."""
    if values.is_complex():
        return values.to(torch.complex128)
    return values.double() if values.is_floating_point() else values


def same(first: Tensor, second: Tensor) -> Tensor:
    return (first == second) | (first.isnan() & second.isnan())


def least_unflushed(dtype: torch.dtype) -> float:
    """Return the magnitude below which XLA gives zero. Narrow floats are computed in float32."""
    return torch.finfo(torch.promote_types(dtype, torch.float32)).tiny


def errors(values: Tensor, exact: Tensor) -> Tensor:
    """Return each element's distance from `exact`, in float64.

    The rounding of `exact` has no error, even if it overflows. Any other NaN or infinity has an
    infinite one.
    """
    values, exact = parts(values), parts(exact).double()
    distance = (values.double() - exact).abs().nan_to_num(torch.inf, torch.inf)
    return distance.masked_fill(same(values, exact.to(values.dtype)), 0)


def scores(
    ours: Tensor,
    cpus: Tensor,
    exact: Tensor,
    *,
    epsilons: float = EPSILONS,
    pooled: bool = False,
    cpu_error: Tensor | None = None,
) -> Tensor:
    """Score each element of `ours`. `exact` is what the CPU computes from widened operands.

    The CPU's own answer always passes, and so does a zero in place of a denormal. Where the CPU
    has an infinite error, any other answer must be right to within `epsilons`.

    With `pooled`, each element may be as far off as the CPU's worst one. That suits results of
    one scale, such as the sums of like rows, where the CPU's error in one element is luck.
    `cpu_error` is another such measure, for each element.
    """
    ours, cpus, exact = parts(ours), parts(cpus), parts(exact)
    if ours.shape != cpus.shape or ours.dtype != cpus.dtype:
        raise ValueError(
            f"got {ours.dtype} {list(ours.shape)}, not {cpus.dtype} {list(cpus.shape)}"
        )
    if not cpus.is_floating_point():
        return torch.where((ours == cpus) | (ours == exact), 0, torch.inf).double()
    cpu_errors = errors(cpus, exact).nan_to_num(posinf=0)
    if pooled and cpu_errors.numel():
        cpu_errors = cpu_errors.max()
    if cpu_error is not None:
        cpu_errors = cpu_errors.maximum(cpu_error)
    limits = torch.finfo(cpus.dtype)
    magnitudes = exact.double().abs().nan_to_num(0, 0).clamp(min=limits.tiny)
    allowed = torch.maximum(TIMES_THE_CPU * cpu_errors, epsilons * limits.eps * magnitudes)
    least = least_unflushed(cpus.dtype)
    flushed = (ours == 0) & ((exact.double().abs() < least) | (cpus.double().abs() < least))
    our_errors = errors(ours, exact)
    ratios = (our_errors / allowed).nan_to_num(torch.inf, torch.inf)
    return ratios.masked_fill(same(ours, cpus) | flushed | (our_errors == 0), 0)


def score(
    ours: Tensor, cpus: Tensor, exact: Tensor, *, epsilons: float = EPSILONS, pooled: bool = False
) -> float:
    """Return the worst of `scores`."""
    each = scores(ours, cpus, exact, epsilons=epsilons, pooled=pooled)
    return each.max().item() if each.numel() else 0.0
