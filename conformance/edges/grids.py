"""The huge, tiny and special values at which elementwise ops are tried."""

import math

import torch
from torch import Tensor

# Poles, branch points, and the arguments at which exp overflows or vanishes in each dtype.
LANDMARKS = [0.5, 1, 2, 3, math.pi / 2, math.pi, 11.5, 17.3, 88.5, 89.2, 100, 709.5, 710.2, 1000]


def _signed(magnitudes: list[float], dtype: torch.dtype) -> Tensor:
    positive = torch.tensor([0, math.inf, *magnitudes], dtype=torch.float64).to(dtype).unique()
    return torch.cat([positive, -positive, torch.tensor([math.nan], dtype=dtype)])


def few(dtype: torch.dtype) -> Tensor:
    """Return about twenty values, one of each kind."""
    limits = torch.finfo(dtype)
    return _signed(
        [limits.tiny * 3, limits.tiny**0.53, 0.3, 1, 2.5, 100, limits.max**0.53, limits.max * 0.7],
        dtype,
    )


def some(dtype: torch.dtype) -> Tensor:
    """Return about eighty values, with a denormal and the ends of the dtype."""
    limits = torch.finfo(dtype)
    ends = [limits.tiny / 8, limits.tiny, limits.max, 1 - limits.eps, 1 + limits.eps]
    between = [
        limits.eps**2,
        limits.eps / 3,
        1e-3,
        0.6,
        0.8,
        0.999,
        7,
        40.25,
        127,
        1e5,
        3 / limits.eps,
    ]
    finite = few(dtype)[few(dtype).isfinite()].abs().tolist()
    return _signed([*ends, *between, *LANDMARKS, *finite], dtype)


def many(dtype: torch.dtype) -> Tensor:
    """Return a few thousand values, which visit every scale and close in on each landmark."""
    limits = torch.finfo(dtype)
    scales = torch.logspace(
        math.log10(limits.tiny), math.log10(limits.max), 400, dtype=torch.float64
    )
    moderate = torch.logspace(-3, 7, 600, dtype=torch.float64)
    steps = torch.logspace(math.log10(limits.eps), -1, 12, dtype=torch.float64)
    near = torch.tensor(LANDMARKS, dtype=torch.float64)[:, None] * (1 + torch.cat([steps, -steps]))
    finite = some(dtype)[some(dtype).isfinite()].abs().double()
    return _signed(torch.cat([scales, moderate, near.flatten(), finite]).tolist(), dtype)


def _combinations(*axes: Tensor) -> list[Tensor]:
    return [axis.flatten() for axis in torch.meshgrid(*axes, indexing="ij")]


def operands(dtype: torch.dtype, count: int) -> list[Tensor]:
    """Return `count` vectors that hold every combination of values, of fewer as they are more."""
    real, axes = dtype.to_real(), count * (1 + dtype.is_complex)
    values = many(real) if axes == 1 else some(real) if axes == 2 else few(real)
    if axes > 4:
        values = values[::3]
    vectors = _combinations(*[values] * axes)
    if dtype.is_complex:
        return [torch.complex(*vectors[i : i + 2]) for i in range(0, axes, 2)]
    return vectors
