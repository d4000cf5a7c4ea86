"""Checks what PyTorch keeps track of when a call writes to a tensor.

A write advances the tensor's version counter, by which autograd sees that a saved value is stale.
An inference tensor has no counter, so writing to one outside inference mode raises. No value is
read here, which keeps these checks cheap: the calls are recorded, and then dropped.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch.testing._internal.opinfo.core import OpInfo, SampleInput
from torch.utils._pytree import tree_map_only

from conformance.comparison import MismatchError
from conformance.refusals import require_same
from conformance.results import Result
from conformance.samples import copied_to, of_each_kind, spread, tensors_in

# Of a call's tensors, this many that it writes, and as many that it reads, take a turn as the
# inference tensor.
TURNS = 3


@dataclass
class Call:
    op: OpInfo
    function: Callable[..., object]
    sample: SampleInput

    def run(self, sample: SampleInput) -> object:
        return self.function(sample.input, *sample.args, **sample.kwargs)

    def written(self) -> list[int]:
        """Values are looked at too, since batch norm updates its statistics unannounced."""
        copy = copied_to(self.sample, "cpu", self.op)
        pairs = zip(tensors_in(copy), tensors_in(self.sample), strict=True)
        before = [(tensor, tensor._version, original) for tensor, original in pairs]
        self.run(copy)
        return [
            position
            for position, (tensor, version, original) in enumerate(before)
            if tensor._version != version or has_changed(tensor, original)
        ]

    def attempt(
        self, device: str, inference: int | None, in_mode: bool
    ) -> tuple[Exception | None, list[int]]:
        """Return what is raised, and whose versions advance, given one inference tensor or none."""
        positions = itertools.count()

        def convert(tensor: torch.Tensor) -> torch.Tensor:
            if next(positions) != inference:
                return tensor.detach()
            with torch.inference_mode():
                return tensor.clone()

        copy = copied_to(self.sample, device, self.op)
        parts = copy.input, copy.args, copy.kwargs
        first, args, kwargs = tree_map_only(torch.Tensor, convert, parts)
        copy = SampleInput(first, args=args, kwargs=kwargs)
        before = [(i, t, t._version) for i, t in enumerate(tensors_in(copy)) if i != inference]
        try:
            with torch.inference_mode() if in_mode else torch.no_grad():
                self.run(copy)
        except Exception as error:
            return error, []
        return None, [i for i, tensor, version in before if tensor._version != version]


def has_changed(tensor: torch.Tensor, original: torch.Tensor) -> bool:
    if tensor.layout != torch.strided:
        return False
    if tensor.shape != original.shape:
        return True
    return not ((tensor == original) | (tensor.isnan() & original.isnan())).all()


def with_fitting_out(op: OpInfo, sample: SampleInput) -> Call:
    """An `out` that had to be resized would have its version advanced by that alone."""
    plain = Call(op, op, sample)
    out = tree_map_only(torch.Tensor, torch.clone, plain.run(copied_to(sample, "cpu", op)))
    kwargs = {**sample.kwargs, "out": tuple(out) if isinstance(out, tuple) else out}
    return Call(op, op, SampleInput(sample.input, args=sample.args, kwargs=kwargs))


def calls_of(op: OpInfo, sample: SampleInput) -> Iterator[tuple[str, Callable[[], Call]]]:
    yield "", lambda: Call(op, op, sample)
    if op.inplace_variant is not None:
        yield ", in place", lambda: Call(op, op.inplace_variant, sample)
    if op.supports_out:
        yield ", out=", lambda: with_fitting_out(op, sample)


def compare_attempts(call: Call, written: list[int], name: str, result: Result) -> None:
    read = [i for i in range(len(tensors_in(call.sample))) if i not in written]
    turns = [*spread(written, TURNS), *spread(read, TURNS)]
    outside = [(position, False) for position in [None, *turns]]
    for inference, in_mode in [*outside, (None, True), (written[0], True)]:
        result.reason = name + f", with tensor {inference} for inference" * (inference is not None)
        result.reason += ", in inference mode" * in_mode
        expected_error, expected = call.attempt("cpu", inference, in_mode)
        error, advanced = call.attempt("tpu", inference, in_mode)
        require_same(error, expected_error)
        if advanced != expected:
            raise MismatchError(f"versions advance for tensors {advanced}, not {expected}")


@torch.no_grad()
def check_writes(op: OpInfo, samples: list[tuple[int, SampleInput]], result: Result) -> None:
    for index, sample in of_each_kind(samples):
        for form, make_call in calls_of(op, sample):
            try:
                written = (call := make_call()).written()
            except Exception:
                # A call that the CPU refuses writes nothing. Refusals have a check of their own.
                continue
            if written:
                compare_attempts(call, written, f"sample {index}{form}", result)
                result.writes += 1
