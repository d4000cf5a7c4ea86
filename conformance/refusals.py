"""Checks that `tpu` raises where `cpu` does."""

from collections.abc import Callable
from functools import partial

from torch.testing._internal.opinfo.core import OpInfo, SampleInput

from conformance.comparison import MismatchError
from conformance.forms import Form, observe, with_out
from conformance.results import Result
from conformance.samples import copied_to, tensors_in
from torchtpu import tpu

# Valid calls that the CPU refuses. This `normal` broadcasts its mean against `out` before it
# resizes `out`, so it takes no empty one.
FAULTS_OF_THE_CPU = {("normal.number_mean", with_out)}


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
