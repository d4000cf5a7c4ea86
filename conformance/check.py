"""Compares one OpInfo entry, in one dtype, on `tpu` and `cpu`."""

import functools
import random
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.testing._internal.opinfo.core import OpInfo, SampleInput

from conformance.comparison import MismatchError, compare
from conformance.forms import (
    Form,
    Seen,
    deterministic,
    functional,
    in_place,
    observe,
    with_gradients,
    with_out,
    with_reshaped_out,
    with_strided_out,
)
from conformance.properties import PROPERTIES
from conformance.refusals import (
    FAULTS_OF_THE_CPU,
    check_error_inputs,
    check_mistakes,
    check_refusal,
    describe,
)
from conformance.results import PADDED, Result
from conformance.samples import spread, tensors_in
from conformance.writes import check_writes
from torchtpu import tpu

# Every sample is run in its functional form. This many, evenly spread, also run in the other forms.
SAMPLES_IN_EVERY_FORM = 3
# Samples are recorded in batches, since one large program compiles faster than many small ones.
BATCH = 16
OUTS_WITH_GAPS = {"strided out=": with_strided_out, "reshaped out=": with_reshaped_out}

# A name, the forms to try until the CPU accepts one, and a sample.
Case = tuple[str, list[Form], SampleInput]
# A case's name, a form and a sample, and what the CPU raised for them.
Refusal = tuple[str, Form, SampleInput, Exception]


def dtype_of(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name.removesuffix(PADDED))
    return dtype


def is_differentiable(op: OpInfo, dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and op.supports_autograd


def samples_of(op: OpInfo, dtype: torch.dtype) -> list[tuple[int, SampleInput]]:
    torch.manual_seed(0)
    random.seed(0)
    return list(enumerate(op.sample_inputs("cpu", dtype, is_differentiable(op, dtype))))


def cases_of(
    op: OpInfo, dtype: torch.dtype, samples: list[tuple[int, SampleInput]]
) -> Iterator[Case]:
    plain: list[Form] = (
        [with_gradients, functional] if is_differentiable(op, dtype) else [functional]
    )
    has_in_place = op.inplace_variant is not None and op.full_name not in PROPERTIES
    for index, sample in samples:
        yield f"sample {index}", plain, sample
    for index, sample in spread(samples, min(SAMPLES_IN_EVERY_FORM, (len(samples) + 1) // 2)):
        if all(t.layout == torch.strided for t in tensors_in(sample)):
            yield f"sample {index}, strided at an offset", plain, sample.noncontiguous()
        if has_in_place and not sample.broadcasts_input:
            yield f"sample {index}, in place", [in_place], sample
        if op.supports_out:
            yield f"sample {index}, out=", [with_out], sample
        # What these forms look at does not depend on the dtype.
        for name, form in OUTS_WITH_GAPS.items() if dtype == torch.float32 else []:
            if op.supports_out and (op.full_name, form) not in FAULTS_OF_THE_CPU:
                yield f"sample {index}, {name}", [form], sample
    for index, sample in spread(samples, 1) if dtype == torch.float32 else []:
        yield f"sample {index}, in deterministic mode", [deterministic], sample


def on_cpu(op: OpInfo, case: Case, refusals: list[Refusal]) -> tuple[Form, Seen] | None:
    """Return the first form that the CPU accepts, and add those before it to the refusals."""
    name, forms, sample = case
    for form in forms:
        try:
            return form, observe(form, op, sample, "cpu")
        except Exception as error:
            refusals.append((name, form, sample, error.with_traceback(None)))
    return None


def in_float64(op: OpInfo, form: Form, sample: SampleInput, dtype: torch.dtype) -> Seen | None:
    """Where there is no such result, a difference cannot be put down to rounding, and is wrong."""

    def widen(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.dtype == dtype:
            return value.detach().double().requires_grad_(value.requires_grad)
        return torch.float64 if value is dtype else value

    accepted = dtype.is_floating_point and on_cpu(op, ("", [form], sample.transform(widen)), [])
    return accepted[1] if accepted else None


def check_cases(
    op: OpInfo, dtype: torch.dtype, cases: list[Case], result: Result
) -> tuple[str | None, list[Refusal]]:
    """Return the first difference that is only rounding, if any, and what the CPU refused."""
    rounding = None
    refusals: list[Refusal] = []
    # The first case runs alone, which leaves a small program to compile for TPUs.
    for batch in [cases[:1], *(cases[i : i + BATCH] for i in range(1, len(cases), BATCH))]:
        pending = []
        tpu.reset_history()
        for name, forms, sample in batch:
            if accepted := on_cpu(op, (name, forms, sample), refusals):
                form, expected = accepted
                result.reason, result.cases = name, result.cases + 1
                exact = functools.partial(in_float64, op, form, sample, dtype)
                pending.append((name, observe(form, op, sample, "tpu"), expected, exact))
        for result.reason, actual, expected, exact in pending:
            if difference := compare(actual, expected, dtype, exact):
                rounding = rounding or f"{result.reason}: {difference}"
    return rounding, refusals


def check(
    op: OpInfo, dtype_name: str, max_samples: int | None = None
) -> tuple[Result, list[tpu.Program]]:
    """Return the entry's result, and the programs that it ran."""
    result, modes = Result(op.full_name, dtype_name), tpu.Padding
    mode = modes.FORCE if dtype_name.endswith(PADDED) else modes.AUTO
    with tpu.padding(mode), tpu.capture_programs() as programs:
        fill_in(result, op, dtype_of(dtype_name), max_samples)
    result.has_rules = any(program.rules for program in programs)
    result.ran_padded = any(program.padded_rules for program in programs)
    return result, programs


def run_checks(result: Result, op: OpInfo, dtype: torch.dtype, max_samples: int | None) -> None:
    samples = spread(samples_of(op, dtype), max_samples)
    try:
        rounding, refusals = check_cases(op, dtype, list(cases_of(op, dtype, samples)), result)
    finally:
        # What follows makes mistakes on purpose, and a fallback that only raises is no loss.
        result.fallbacks = sorted(tpu.stats()["fallbacks"])
    for result.reason, form, sample, error in refusals:
        check_refusal(op, form, sample, error, result)
    check_writes(op, samples, result)
    if dtype == torch.float32:
        check_error_inputs(op, result)
        check_mistakes(op, samples, result)
    if result.cases:
        result.outcome, result.reason = "rounding" if rounding else "pass", rounding or ""
    else:
        result.outcome = "absent"
        result.reason = f"cpu raises {describe(refusals[0][3])}" if refusals else "no samples"


def fill_in(result: Result, op: OpInfo, dtype: torch.dtype, max_samples: int | None) -> None:
    tpu.reset_stats()
    with warnings.catch_warnings(), tpu.precision(tpu.Precision.HIGHEST):
        warnings.simplefilter("ignore")
        try:
            run_checks(result, op, dtype, max_samples)
        except Exception as error:
            result.outcome = "wrong" if isinstance(error, MismatchError) else "error"
            kind = "" if isinstance(error, MismatchError) else f"{type(error).__name__}: "
            result.reason += f": {kind}{' '.join(str(error).split())[:300]}"
    # A failure that this entry left unread must not be charged to the next.
    try:
        tpu.synchronize()
    except Exception as error:
        if result.outcome not in ("wrong", "error"):
            result.outcome, result.reason = "error", str(error)[:300]
