"""Tries any other op on OpInfo's own samples, with their floats made huge, tiny or special.

The variants of a sample have its sizes, so they all run one compiled program.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.testing._internal.opinfo.core import OpInfo, SampleInput
from torch.utils._pytree import tree_leaves

from conformance.comparison import is_inexact
from conformance.edges.pointwise import flushing_denormals
from conformance.edges.scoring import parts, scores, widened
from conformance.forms import functional
from conformance.samples import copied_to, spread, tensors_in

SAMPLES = 2
# A NaN makes the CPU's LAPACK crash in these.
NEED_FINITE_VALUES = {"linalg.eigvals"}


def _scaled(factor: Callable[[torch.finfo], float]) -> Callable[[Tensor], Tensor]:
    return lambda x: x * factor(torch.finfo(x.dtype))


def _with_one(value: float) -> Callable[[Tensor], Tensor]:
    def change(x: Tensor) -> Tensor:
        changed = x.contiguous().clone()
        changed.view(-1)[x.numel() // 3 : x.numel() // 3 + 1] = value
        return changed

    return change


# Each changes a sample's first argument.
SCALINGS = {
    "a square overflows": _scaled(lambda limits: limits.max**0.55),
    "a square vanishes": _scaled(lambda limits: limits.tiny**0.6),
    "exp overflows": _scaled(lambda limits: math.log(limits.max)),
    "zeros": _scaled(lambda limits: 0),
}
SPECIALS = {
    "one NaN": _with_one(math.nan),
    "one infinity": _with_one(math.inf),
    "one negative infinity": _with_one(-math.inf),
}


def _changed(sample: SampleInput, change: Callable[[Tensor], Tensor]) -> SampleInput:
    first = next(t for t in tensors_in(sample) if is_inexact(t))
    new = change(first)
    return sample.transform(lambda value: new if value is first else value)


def _in_double(sample: SampleInput, dtype: torch.dtype) -> SampleInput:
    wide = widened(torch.empty(0, dtype=dtype)).dtype
    return sample.transform(
        lambda value: (
            widened(value) if isinstance(value, Tensor) else wide if value is dtype else value
        )
    )


def _results(op: OpInfo, sample: SampleInput, device: str) -> list[Tensor]:
    values = tree_leaves(functional(op, copied_to(sample, device, op))["values"])
    tensors = [torch.as_tensor(v) for v in values if isinstance(v, Tensor | int | float | complex)]
    return [t.cpu().to_dense() for t in tensors]


def _fault(op: OpInfo, sample: SampleInput, dtype: torch.dtype) -> str | None:
    try:
        plain, exacts = _results(op, sample, "cpu"), _results(op, _in_double(sample, dtype), "cpu")
        with flushing_denormals():
            flushed = _results(op, sample, "cpu")
    except (RuntimeError, ValueError, AssertionError):
        return None
    for ours, *answers, exact in zip(
        _results(op, sample, "tpu"), plain, flushed, exacts, strict=True
    ):
        if exact.shape != answers[0].shape:
            exact = widened(answers[0])
        each = torch.minimum(
            *(scores(ours, cpus, exact, pooled=True) for cpus in answers)
        ).flatten()
        if failing := int((each > 1).sum()):
            at = each.argmax()
            mine, theirs, right = (parts(t).flatten()[at].item() for t in (ours, answers[0], exact))
            worst = f"{mine:.7g}, not {theirs:.7g} or {right:.7g} (score {each[at]:.3g})"
            return f"{failing} of {len(each)} elements, such as {worst}"
    return None


def check(op: OpInfo, dtype: torch.dtype) -> list[str] | None:
    """Return the faults, or None if no sample has floats to change."""
    torch.manual_seed(0)
    samples = [
        sample
        for sample in op.sample_inputs("cpu", dtype)
        if all(t.layout == torch.strided for t in tensors_in(sample))
        # The check of a dropout mask needs weights that do not vanish.
        and not sample.kwargs.get("dropout_p")
        and any(is_inexact(t) and t.numel() > 1 for t in tensors_in(sample))
    ]
    found = []
    for index, sample in spread(list(enumerate(samples)), SAMPLES):
        for name, change in (
            SCALINGS if op.name in NEED_FINITE_VALUES else SCALINGS | SPECIALS
        ).items():
            try:
                fault = _fault(op, _changed(sample, change), dtype)
            except (RuntimeError, ValueError, IndexError) as error:
                fault = f"{type(error).__name__}: {str(error)[:200]}"
            if fault:
                found.append(f"sample {index}, {name}: {fault}")
    return found if samples else None
