"""Checks that `tpu` raises where `cpu` does."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.testing._internal.opinfo.core import OpInfo, SampleInput
from torch.utils._pytree import tree_flatten, tree_unflatten

from conformance.comparison import MismatchError
from conformance.forms import (
    Form,
    Seen,
    called,
    observe,
    with_out,
    with_reshaped_out,
    with_strided_out,
    written_out,
)
from conformance.results import Result
from conformance.samples import copied_to, of_each_kind, tensors_in
from torchtpu import tpu

# Valid calls that the CPU refuses or gets wrong.
FAULTS_OF_THE_CPU = {
    # These broadcast their mean against `out` before they resize `out`.
    ("normal", with_reshaped_out),
    ("normal.number_mean", with_out),
    ("normal.number_mean", with_reshaped_out),
    # These do not resize their statistics.
    ("native_batch_norm", with_reshaped_out),
    ("_native_batch_norm_legit", with_reshaped_out),
    # These write to `out` as if it had no gaps.
    ("narrow_copy", with_strided_out),
    ("nn.functional.avg_pool3d", with_strided_out),
    ("nn.functional.gelu", with_strided_out),
    # It ignores a rate of dropout that is negative or NaN, unless it picks its fused kernel.
    ("nn.functional.scaled_dot_product_attention", called),
}
# Each float argument takes these values in turn. The last is too large for float32.
ODD_NUMBERS = [-1.5, 0.0, torch.nan, 1e39]
# Each makes an `out` that many ops refuse, from a result.
ODD_OUTS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "of integers": lambda result: torch.zeros_like(result, dtype=torch.int16),
    "of float64": lambda result: torch.zeros_like(result, dtype=torch.float64),
    "that is expanded": lambda result: result.clone().as_strided(result.shape, [0] * result.dim()),
}


def raised_by(call: Callable[[], object]) -> Exception | None:
    """A check of data fails only when its program runs, so the result is kept until then."""
    try:
        _kept = call()
        tpu.synchronize()
    except Exception as error:
        return error
    return None


def describe(error: Exception | None) -> str:
    return f"{type(error).__name__} ({' '.join(str(error).split())[:110]})" if error else "nothing"


def require_same(actual: Exception | None, expected: Exception | None) -> None:
    if type(actual) is not type(expected):
        raise MismatchError(f"raises {describe(actual)}, not {describe(expected)}")


def check_refusal(
    op: OpInfo, form: Form, sample: SampleInput, expected: Exception, result: Result
) -> None:
    """Account for a case on which `cpu` raised.

    NotImplementedError says that the CPU lacks a kernel, and not that the call is a mistake. The
    device may have one, and then there is nothing to compare it with.
    """
    actual = raised_by(partial(observe, form, op, sample, "tpu"))
    is_valid = (
        isinstance(expected, NotImplementedError) or (op.full_name, form) in FAULTS_OF_THE_CPU
    )
    if actual is None and is_valid:
        result.without_reference += 1
    else:
        require_same(actual, expected)
        result.refused += 1


def check_error_inputs(op: OpInfo, result: Result) -> None:
    def call(sample: SampleInput, device: str) -> object:
        sample = copied_to(sample, device, op)
        return op(sample.input, *sample.args, **sample.kwargs)

    for index, case in enumerate([] if op.error_inputs_func is None else op.error_inputs("cpu")):
        result.reason = f"error input {index}"
        if all(t.device.type == "cpu" for t in tensors_in(case.sample_input)):
            expected = raised_by(partial(call, case.sample_input, "cpu"))
            require_same(raised_by(partial(call, case.sample_input, "tpu")), expected)
            result.refused += expected is not None


def mistakes_in(op: OpInfo, sample: SampleInput) -> Iterator[tuple[str, Form, SampleInput]]:
    """Yield calls that differ from a valid one in a number, or in their `out`."""

    def into(make: Callable[[torch.Tensor], torch.Tensor], op: OpInfo, sample: SampleInput) -> Seen:
        return {"values": written_out(op, sample, make)}

    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
    for position in [i for i, leaf in enumerate(leaves) if isinstance(leaf, float)][:4]:
        for number in ODD_NUMBERS:
            odd = [*leaves[:position], number, *leaves[position + 1 :]]
            first, args, kwargs = tree_unflatten(odd, structure)
            yield (
                f"{number} as argument {position}",
                called,
                SampleInput(first, args=args, kwargs=kwargs),
            )
    for name, make in ODD_OUTS.items() if op.supports_out else []:
        yield f"out= {name}", partial(into, make), sample


@torch.no_grad()
def check_mistakes(op: OpInfo, samples: list[tuple[int, SampleInput]], result: Result) -> None:
    """What the CPU refuses of these must be refused here. A call that it takes is not made."""
    for index, sample in of_each_kind(samples):
        for name, form, mistaken in mistakes_in(op, sample):
            result.reason = f"sample {index}, with {name}"
            expected = raised_by(partial(observe, form, op, mistaken, "cpu"))
            if expected and not isinstance(expected, NotImplementedError):
                check_refusal(op, form, mistaken, expected, result)
