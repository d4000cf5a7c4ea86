"""Compares one OpInfo entry, in one dtype, on `tpu` and `cpu`."""

import functools
import warnings
from dataclasses import dataclass, field

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from conformance.comparison import MismatchError, compare
from conformance.properties import PROPERTIES
from conformance.samples import copied_to, tensors_in

# Every sample is run in its functional form. This many, evenly spread, also run in the other forms.
SAMPLES_IN_EVERY_FORM = 3
# Samples are recorded in batches, since one large program compiles faster than many small ones.
BATCH = 16
# After the name of a dtype, this forces padding on.
PADDED = "-padded"


@dataclass
class Result:
    entry: str
    dtype: str
    # "pass", or "absent" if the CPU runs no sample. Or a failure: "rounding" or "wrong" for a
    # different result, and "error" for an exception, a crash or a hang.
    outcome: str = "pass"
    reason: str = ""
    cases: int = 0
    fallbacks: list[str] = field(default_factory=list)
    seconds: float = 0.0
    # Whether any Go rule ran, and whether one ran on padded arrays.
    has_rules: bool = False
    ran_padded: bool = False


def dtype_of(name):
    return getattr(torch, name.removesuffix(PADDED))


def spread(items, count):
    if count is None or len(items) <= count:
        return items
    return [items[(2 * i + 1) * len(items) // (2 * count)] for i in range(count)]


def layout_of(value):
    """Strides count only along dimensions that have several elements."""
    if not isinstance(value, torch.Tensor):
        return type(value).__name__
    strides = None
    if value.layout == torch.strided and value.numel() > 0:
        strides = [s if n > 1 else None for n, s in zip(value.shape, value.stride(), strict=True)]
    return value.dtype, tuple(value.shape), strides


def observed(op, sample, result):
    """Return a result's layout, and the values that must agree."""
    prop = PROPERTIES.get(op.full_name)
    layout = [layout_of(leaf) for leaf in tree_leaves(result)]
    return {"layout": layout, "values": prop(sample, result) if prop else result}


def functional(op, sample):
    seen = observed(op, sample, op(sample.input, *sample.args, **sample.kwargs))
    if op.full_name not in PROPERTIES:
        seen["inputs"] = tensors_in(sample)
    return seen


def with_gradients(op, sample):
    seen = functional(op, sample)
    values = seen["values"]
    if sample.output_process_fn_grad and op.full_name not in PROPERTIES:
        values = sample.output_process_fn_grad(values)
    outputs = [t for t in tensors_in(values) if t.requires_grad]
    inputs = [t for t in tensors_in(sample) if t.requires_grad]
    if outputs and inputs:
        generator, drawn = torch.Generator().manual_seed(0), [torch.float32, torch.complex64]
        weights = [
            torch.randn(t.shape, dtype=drawn[t.is_complex()], generator=generator).to(
                t.device, t.dtype
            )
            for t in outputs
        ]
        seen["gradients"] = torch.autograd.grad(outputs, inputs, weights, allow_unused=True)
    return seen


@torch.no_grad()
def in_place(op, sample):
    result = op.inplace_variant(sample.input, *sample.args, **sample.kwargs)
    return {"returns its input": result is sample.input, **observed(op, sample, sample.input)}


@torch.no_grad()
def with_out(op, sample):
    template = op(sample.input, *sample.args, **sample.kwargs)
    out = tree_map_only(torch.Tensor, lambda t: t.new_empty(0), template)
    out = tuple(out) if isinstance(out, tuple) else out
    op(sample.input, *sample.args, **sample.kwargs, out=out)
    return observed(op, sample, out)


def cases_of(op, dtype, max_samples):
    """Yield a name, the forms to try until the CPU accepts one, and a sample."""
    differentiable = dtype == torch.float32 and op.supports_autograd
    torch.manual_seed(0)
    samples = list(enumerate(op.sample_inputs("cpu", dtype, requires_grad=differentiable)))
    samples = spread(samples, max_samples)
    plain = [with_gradients, functional] if differentiable else [functional]
    for index, sample in samples:
        yield f"sample {index}", plain, sample
    for index, sample in spread(samples, min(SAMPLES_IN_EVERY_FORM, (len(samples) + 1) // 2)):
        if all(t.layout == torch.strided for t in tensors_in(sample)):
            yield f"sample {index}, strided at an offset", plain, sample.noncontiguous()
        if op.inplace_variant and not sample.broadcasts_input and op.full_name not in PROPERTIES:
            yield f"sample {index}, in place", [in_place], sample
        if op.supports_out:
            yield f"sample {index}, out=", [with_out], sample


def on_cpu(op, forms, sample):
    for form in forms:
        try:
            return form, form(op, copied_to(sample, "cpu", op))
        except Exception:
            continue
    return None, None


def in_float64(op, form, sample, dtype):
    def widen(value):
        if isinstance(value, torch.Tensor) and value.dtype == dtype:
            return value.detach().double().requires_grad_(value.requires_grad)
        return torch.float64 if value is dtype else value

    return on_cpu(op, [form], sample.transform(widen))[1] if dtype.is_floating_point else None


def check_samples(op, dtype, max_samples, result):
    """Return the first difference that is only rounding, if there is one."""
    cases, rounding = list(cases_of(op, dtype, max_samples)), None
    # The first case runs alone, which leaves a small program to compile for TPUs.
    for batch in [cases[:1], *(cases[i : i + BATCH] for i in range(1, len(cases), BATCH))]:
        pending = []
        for name, forms, sample in batch:
            form, expected = on_cpu(op, forms, sample)
            if form is not None:
                result.reason, result.cases = name, result.cases + 1
                exact = functools.partial(in_float64, op, form, sample, dtype)
                pending.append((name, form(op, copied_to(sample, "tpu", op)), expected, exact))
        for result.reason, actual, expected, exact in pending:
            if difference := compare(actual, expected, dtype, exact):
                rounding = rounding or f"{result.reason}: {difference}"
    return rounding


def raised_by(op, sample, device):
    try:
        sample = copied_to(sample, device, op)
        op(sample.input, *sample.args, **sample.kwargs)
        torch.tpu.synchronize()
    except Exception as error:
        return type(error)
    return None


def check_errors(op, result):
    for index, case in enumerate(op.error_inputs("cpu") if op.error_inputs_func else []):
        result.reason = f"error input {index}"
        if all(t.device.type == "cpu" for t in tensors_in(case.sample_input)):
            expected = raised_by(op, case.sample_input, "cpu")
            if expected and (actual := raised_by(op, case.sample_input, "tpu")) is not expected:
                raise MismatchError(f"raises {actual and actual.__name__}, not {expected.__name__}")


def check(op, dtype_name, max_samples=None):
    """Return the entry's result, and the programs that it ran."""
    result, modes = Result(op.full_name, dtype_name), torch.tpu.Padding
    mode = modes.FORCE if dtype_name.endswith(PADDED) else modes.AUTO
    with torch.tpu.padding(mode), torch.tpu.capture_programs() as programs:
        fill_in(result, op, dtype_of(dtype_name), max_samples)
    result.has_rules = any(program.rules for program in programs)
    result.ran_padded = any(program.padded_rules for program in programs)
    return result, programs


def fill_in(result, op, dtype, max_samples):
    torch.tpu.reset_stats()
    with warnings.catch_warnings(), torch.tpu.precision(torch.tpu.Precision.HIGHEST):
        warnings.simplefilter("ignore")
        try:
            try:
                rounding = check_samples(op, dtype, max_samples, result)
            finally:
                result.fallbacks = sorted(torch.tpu.stats()["fallbacks"])
            if dtype == torch.float32:
                check_errors(op, result)
            result.outcome = "rounding" if rounding else "pass" if result.cases else "absent"
            result.reason = rounding or ""
        except Exception as error:
            result.outcome = "wrong" if isinstance(error, MismatchError) else "error"
            kind = "" if isinstance(error, MismatchError) else f"{type(error).__name__}: "
            result.reason += f": {kind}{' '.join(str(error).split())[:300]}"
    # A failure that this entry left unread must not be charged to the next.
    try:
        torch.tpu.synchronize()
    except Exception as error:
        if result.outcome == "pass":
            result.outcome, result.reason = "error", str(error)[:300]
