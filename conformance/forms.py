"""The forms in which a sample is run, and what is observed of each."""

from collections.abc import Callable
from typing import Any

import torch
from torch.testing._internal.opinfo.core import OpInfo, SampleInput
from torch.utils._pytree import tree_leaves, tree_map_only

from conformance.properties import PROPERTIES
from conformance.samples import copied_to, tensors_in

Seen = dict[str, Any]
Form = Callable[[OpInfo, SampleInput], Seen]


def observe(form: Form, op: OpInfo, sample: SampleInput, device: str) -> Seen:
    """Run a form on a copy of a sample, and add whose version counters it advanced.

    How far a counter advances is not compared. Autograd asks only whether it did, and the CPU's
    own count depends on how many ops a kernel is made of.
    """
    sample = copied_to(sample, device, op)
    before = [(tensor, tensor._version) for tensor in tensors_in(sample)]
    seen = form(op, sample)
    return {**seen, "advanced": [i for i, (t, old) in enumerate(before) if t._version != old]}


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


@torch.no_grad()
def with_out(op: OpInfo, sample: SampleInput) -> Seen:
    template = op(sample.input, *sample.args, **sample.kwargs)
    out = tree_map_only(torch.Tensor, lambda t: t.new_empty(0), template)
    out = tuple(out) if isinstance(out, tuple) else out
    op(sample.input, *sample.args, **sample.kwargs, out=out)
    return observed(op, sample, out)
