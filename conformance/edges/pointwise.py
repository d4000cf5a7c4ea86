"""Tries an elementwise op at every value of a grid, in one call."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, OpInfo, UnaryUfuncInfo
from torch.utils._pytree import tree_leaves

from conformance.comparison import is_inexact
from conformance.edges import grids
from conformance.edges.scoring import (
    EPSILONS,
    errors,
    least_unflushed,
    parts,
    same,
    scores,
    widened,
)

aten = torch.ops.aten
Evaluate = Callable[[list[Tensor]], Tensor]
# The CPU's error at one point is luck, so we take its worst over this many floats on each side.
NEIGHBOURS = 4
# In double precision we can measure only our distance from the CPU, which holds both errors.
DOUBLE_EPSILONS = 32
# The CPU takes a step for each degree of a polynomial, and for each negative term of zeta.
MOST_STEPS = 1000


@dataclass(frozen=True)
class Formula:
    """An elementwise function of `arity` tensors."""

    function: Callable[..., object]
    arity: int


def _with(function: Callable[..., object], arity: int, *args: object, **kwargs: object) -> Formula:
    return Formula(lambda *tensors: function(*tensors, *args, **kwargs), arity)


# These are the elementwise ops that OpInfo does not mark as such, or reaches only through autograd.
FORMULAS = {
    "addcdiv": Formula(torch.addcdiv, 3),
    "addcmul": Formula(torch.addcmul, 3),
    "clamp": Formula(torch.clamp, 3),
    "lerp": Formula(torch.lerp, 3),
    "logaddexp2": Formula(torch.logaddexp2, 2),
    "nn.functional.gelu": Formula(F.gelu, 1),
    "nn.functional.gelu.tanh": _with(F.gelu, 1, approximate="tanh"),
    "nn.functional.hardswish": Formula(F.hardswish, 1),
    "nn.functional.leaky_relu": Formula(F.leaky_relu, 1),
    "nn.functional.prelu": Formula(lambda x: F.prelu(x, x.new_full([1], 0.25)), 1),
    "nn.functional.rrelu": Formula(F.rrelu, 1),
    "polygamma.polygamma_n_30": Formula(lambda x: x.clamp(min=-MOST_STEPS).polygamma(30), 1),
    **{f"pow.{n}": _with(torch.pow, 1, n) for n in (-2, -1, -0.5, 0.5, 2, 3, 2.5, 7)},
    "elu_backward": Formula(lambda grad, x: aten.elu_backward(grad, 1, 1, 1, False, x), 2),
    "gelu_backward": Formula(aten.gelu_backward, 2),
    "gelu_backward.tanh": _with(aten.gelu_backward, 2, approximate="tanh"),
    "hardsigmoid_backward": Formula(aten.hardsigmoid_backward, 2),
    "hardswish_backward": Formula(aten.hardswish_backward, 2),
    "hardtanh_backward": _with(aten.hardtanh_backward, 2, -1, 1),
    "leaky_relu_backward": _with(aten.leaky_relu_backward, 2, 0.25, False),
    "log_sigmoid_backward": Formula(
        lambda grad, x: aten.log_sigmoid_backward(grad, x, aten.log_sigmoid_forward(x)[1]), 2
    ),
    "logit_backward": Formula(aten.logit_backward, 2),
    "mish_backward": Formula(aten.mish_backward, 2),
    "sigmoid_backward": Formula(aten.sigmoid_backward, 2),
    "silu_backward": Formula(aten.silu_backward, 2),
    "softplus_backward": _with(aten.softplus_backward, 2, 1, 20),
    "softshrink_backward": _with(aten.softshrink_backward, 2, 0.5),
    "tanh_backward": Formula(aten.tanh_backward, 2),
    "threshold_backward": _with(aten.threshold_backward, 2, 0),
}


def formula_of(op: OpInfo, dtype: torch.dtype) -> Formula | None:
    """Return an entry as a formula, if it is elementwise."""
    if not isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo):
        return None
    kwargs = op.sample_kwargs("cpu", dtype, torch.ones(1, dtype=dtype))[0]
    if "polynomial" in op.name:
        return Formula(lambda x, degree: op(x, degree.clamp(max=MOST_STEPS)), 2)
    if op.name == "special.zeta":
        return Formula(lambda s, q: op(s, q.clamp(min=-MOST_STEPS)), 2)
    if kwargs.get("n", 0) > 1:
        return Formula(lambda x: op(x.clamp(min=-MOST_STEPS), **kwargs), 1)
    return _with(op, 1 if isinstance(op, UnaryUfuncInfo) else 2, **kwargs)


@contextlib.contextmanager
def flushing_denormals() -> Iterator[None]:
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def _by_parts(change: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return torch.view_as_complex(change(parts(x))) if x.is_complex() else change(x)


def _flushed(x: Tensor) -> Tensor:
    def flush(part: Tensor) -> Tensor:
        return torch.where(part.double().abs() < least_unflushed(part.dtype), part * 0, part)

    return _by_parts(flush, x) if is_inexact(x) else x


def _moved(x: Tensor, steps: int) -> Tensor:
    factor = 1 + steps * torch.finfo(x.dtype).eps
    return _by_parts(lambda part: (part.double() * factor).to(part.dtype), x)


def _survey(ours: Tensor, evaluate: Evaluate, operands: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the CPU's worst finite error near each element, and where our infinity is its too.

    Double precision has nothing to be held against. There, the error is taken to be what the
    rounding of an operand causes.
    """
    is_double = ours.dtype.to_real() == torch.float64
    if is_double:
        operands = [widened(x) for x in operands]
    centre = evaluate(operands)
    worst = torch.zeros(parts(ours).shape, dtype=torch.float64)
    overflows_alike = torch.zeros_like(worst, dtype=torch.bool)
    for steps in range(-NEIGHBOURS, NEIGHBOURS + 1):
        for index, operand in enumerate(operands):
            near = [*operands[:index], _moved(operand, steps), *operands[index + 1 :]]
            cpus = evaluate(near)
            overflows_alike |= parts(centre).isinf() & (parts(cpus) == parts(ours))
            if not is_double or abs(steps) == 1:
                exact = centre if is_double else evaluate([widened(x) for x in near])
                worst = worst.maximum(errors(cpus, exact).nan_to_num(posinf=0))
    return worst, overflows_alike & parts(ours).isinf()


def _special_values_differ(
    ours: Tensor, cpus: Tensor, exact: Tensor, operands: list[Tensor]
) -> Tensor:
    """Mark zeros of the wrong sign, and parts of complex numbers that miss an infinity or a NaN."""
    mine, theirs = parts(ours), parts(cpus)
    sign = theirs.signbit()
    other_zero = (mine == 0) & (parts(exact) == 0) & (theirs == 0) & (mine.signbit() != sign)
    other_zero &= parts(exact).signbit() == sign
    if not ours.is_complex():
        return other_zero
    # The sign of a zero part picks a side of a branch cut. C leaves it open at infinity and NaN.
    has_sign = operands[0].isfinite()[:, None] & (len(operands) == 1)
    return (other_zero & has_sign) | (~theirs.isfinite() & ~same(mine, theirs))


def _scores(ours: Tensor, evaluate: Evaluate, operands: list[Tensor], flush: bool) -> Tensor:
    """Score against the CPU's vector code or its scalar code, which may differ."""
    answers = []
    for layout in (Tensor.contiguous, lambda x: x.repeat_interleave(2)[::2]):
        exact = evaluate([layout(widened(x)) for x in operands])
        with flushing_denormals() if flush else contextlib.nullcontext():
            answers.append((evaluate([layout(x) for x in operands]), exact))
    if not is_inexact(ours):
        return torch.minimum(*(scores(ours, *answer) for answer in answers))
    cpu_error, overflows_alike = _survey(ours, evaluate, operands)
    epsilons = DOUBLE_EPSILONS if ours.dtype.to_real() == torch.float64 else EPSILONS
    each = [
        scores(ours, *answer, epsilons=epsilons, cpu_error=cpu_error).masked_fill(
            _special_values_differ(ours, *answer, operands), torch.inf
        )
        for answer in answers
    ]
    return torch.minimum(*each).masked_fill(overflows_alike, 0)


def faults(formula: Formula, operands: list[Tensor]) -> list[str]:
    """Describe each element that fails, with the worst first."""
    found = []
    for index, result in enumerate(tree_leaves(formula.function(*[x.to("tpu") for x in operands]))):

        def evaluate(tensors: list[Tensor], index: int = index) -> Tensor:
            return tree_leaves(formula.function(*tensors))[index]

        ours = result.cpu()
        each = _scores(ours, evaluate, operands, flush=False).reshape(len(ours), -1)
        at = (each > 1).any(1).nonzero().flatten()
        if len(at) == 0:
            continue
        # An element may also be what the CPU gives if it too takes denormals for zeros.
        given, ours = [x[at] for x in operands], ours[at]
        flushed = _scores(_flushed(ours), evaluate, [_flushed(x) for x in given], flush=True)
        each = each[at].minimum(flushed.reshape(len(at), -1)).amax(1)
        columns = [column.tolist() for column in (each, ours, evaluate(given), *given)]
        for score, mine, theirs, *point in sorted(
            zip(*columns, strict=True), key=lambda row: -row[0]
        ):
            if score > 1:
                where = ", ".join(f"{x:.9g}" for x in point)
                found.append(f"at {where}: {mine:.9g}, not {theirs:.9g} (score {score:.3g})")
    return found


def check(formula: Formula, dtype: torch.dtype) -> list[str] | None:
    """Return the faults on the grid, or None if the CPU lacks this dtype."""
    operands = grids.operands(dtype, formula.arity)
    try:
        formula.function(*[x[:1] for x in operands])
    except RuntimeError:
        return None
    return faults(formula, operands)
