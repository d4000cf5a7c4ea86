"""The forms in which a sample is run, and what is observed of each."""

import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.testing._internal.common_utils import DeterministicGuard, set_warn_always_context
from torch.testing._internal.opinfo.core import OpInfo, SampleInput
from torch.utils._pytree import tree_leaves, tree_map_only

from conformance.properties import PROPERTIES
from conformance.samples import copied_to, tensors_in

Seen = dict[str, Any]
Form = Callable[[OpInfo, SampleInput], Seen]

# These warnings are about the speed of one device, or greet the first sparse tensor of a process.
NOT_ABOUT_THE_CALL = re.compile(r"\btpu\b|oneDNN|lower the performance|support is in beta state")
# A warning ends with its place in the source, and may give sizes as a kernel has them midway.
INCIDENTAL = re.compile(r" \(Triggered internally.*|\[[\d, ]*\]")
# What the memory around an `out` holds.
UNTOUCHED = 7


def observe(form: Form, op: OpInfo, sample: SampleInput, device: str) -> Seen:
    """Run a form on a copy of a sample, and add its warnings and whose versions it advanced.

    How far a counter advances is not compared. Autograd asks only whether it did, and the CPU's
    own count depends on how many ops a kernel is made of.
    """
    sample = copied_to(sample, device, op)
    before = [(tensor, tensor._version) for tensor in tensors_in(sample)]
    with warnings.catch_warnings(record=True) as caught, set_warn_always_context(True):
        warnings.simplefilter("always")
        seen = form(op, sample)
    texts = {INCIDENTAL.sub("", str(warning.message)) for warning in caught}
    return {
        **seen,
        "advanced": [i for i, (t, old) in enumerate(before) if t._version != old],
        "warnings": sorted(t for t in texts if not NOT_ABOUT_THE_CALL.search(t)),
    }


def layout_of(value: object) -> object:
    """Strides count only along dimensions that have several elements."""
    if not isinstance(value, torch.Tensor):
        return type(value).__name__
    strides = None
    if value.layout == torch.strided and value.numel() > 0:
        strides = [s if n > 1 else None for n, s in zip(value.shape, value.stride(), strict=True)]
    return value.dtype, tuple(value.shape), strides


def observed(op: OpInfo, sample: SampleInput, result: object) -> Seen:
    """Return a result's layout, and the values that must agree."""
    prop = PROPERTIES.get(op.full_name)
    layout = [layout_of(leaf) for leaf in tree_leaves(result)]
    return {"layout": layout, "values": prop(sample, result) if prop else result}


def called(op: OpInfo, sample: SampleInput) -> Seen:
    """For calls of which only the error matters."""
    return {"values": op(sample.input, *sample.args, **sample.kwargs)}


def functional(op: OpInfo, sample: SampleInput) -> Seen:
    seen = observed(op, sample, op(sample.input, *sample.args, **sample.kwargs))
    if op.full_name not in PROPERTIES:
        seen["inputs"] = tensors_in(sample)
    return seen


def with_gradients(op: OpInfo, sample: SampleInput) -> Seen:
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
def in_place(op: OpInfo, sample: SampleInput) -> Seen:
    result = op.inplace_variant(sample.input, *sample.args, **sample.kwargs)
    return {"returns its input": result is sample.input, **observed(op, sample, sample.input)}


def deterministic(op: OpInfo, sample: SampleInput) -> Seen:
    """In this mode new memory is filled, and an op with no fixed result raises."""
    with DeterministicGuard(True):
        return functional(op, sample)


@torch.no_grad()
def written_out(op: OpInfo, sample: SampleInput, make: Callable[[torch.Tensor], Any]) -> Any:
    """Call an op with an `out` that is made from each of its results, and return those."""
    out = tree_map_only(torch.Tensor, make, op(sample.input, *sample.args, **sample.kwargs))
    out = tuple(out) if isinstance(out, tuple) else out
    op(sample.input, *sample.args, **sample.kwargs, out=out)
    return out


@torch.no_grad()
def with_out(op: OpInfo, sample: SampleInput) -> Seen:
    return observed(op, sample, written_out(op, sample, lambda result: result.new_empty(0)))


@torch.no_grad()
def with_gaps_in_out(op: OpInfo, sample: SampleInput, leading: tuple[int, ...]) -> Seen:
    """Each `out` is every other element of a larger tensor, whose rest must stay as it is."""
    wholes = []

    def with_gaps(result: torch.Tensor) -> torch.Tensor:
        wholes.append(result.new_full([2 * result.numel() + 1], UNTOUCHED))
        return wholes[-1][1::2].view(leading + result.shape)

    out = written_out(op, sample, with_gaps)
    rests = [whole.clone() for whole in wholes]
    for rest, part in zip(rests, tensors_in(out), strict=True):
        rest.as_strided(part.shape, part.stride(), part.storage_offset()).fill_(UNTOUCHED)
    # The order in memory of a resized `out` is checked where it starts empty.
    dense = tree_map_only(torch.Tensor, torch.Tensor.contiguous, out)
    return {**observed(op, sample, dense), "around out": rests}


def with_strided_out(op: OpInfo, sample: SampleInput) -> Seen:
    return with_gaps_in_out(op, sample, leading=())


def with_reshaped_out(op: OpInfo, sample: SampleInput) -> Seen:
    """Most ops resize an `out` of another shape, with a warning. Some keep its shape."""
    return with_gaps_in_out(op, sample, leading=(1,))
