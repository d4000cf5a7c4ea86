"""PyTorch's `module_db`. Parameters and buffers are a sample's inputs, as the arguments are."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.testing._internal.common_modules import ModuleInfo, ModuleInput, module_db
from torch.testing._internal.opinfo.core import OpInfo, SampleInput
from torch.utils._pytree import tree_flatten, tree_unflatten

from conformance.samples import spread
from conformance.suites.dense import call_densely
from conformance.suites.entry import entry

# Some modules have hundreds of samples. This many, evenly spread, run in each mode.
SAMPLES = 6


def built(info: ModuleInfo, sample: ModuleInput, dtype: torch.dtype, training: bool) -> nn.Module:
    made, forward = sample.constructor_input, sample.forward_input
    module: nn.Module = info.module_cls(*made.args, **made.kwargs).to(dtype).train(training)
    if info.is_lazy:
        module(*forward.args, **forward.kwargs)
    return module


def as_sample(module: nn.Module, arguments: object, requires_grad: bool) -> SampleInput:
    """Take the tensors out of a call, and leave a function that puts others in their place."""
    leaves, structure = tree_flatten(arguments, lambda leaf: isinstance(leaf, PackedSequence))

    def tensor_of(leaf: Any) -> Any:
        return leaf.data if isinstance(leaf, PackedSequence) else leaf

    def replaced(leaf: Any, tensors: Iterator[Tensor]) -> Any:
        if isinstance(leaf, PackedSequence):
            # The sizes of a packed sequence stay on the CPU, and its order goes with its data.
            data = next(tensors)
            orders = (i if i is None else i.to(data.device) for i in leaf[2:])
            return PackedSequence(data, leaf.batch_sizes, *orders)
        return next(tensors) if isinstance(leaf, Tensor) else leaf

    def forward(state: dict[str, Tensor], tensors: list[Tensor]) -> object:
        supply = iter(tensors)
        args, kwargs = tree_unflatten([replaced(leaf, supply) for leaf in leaves], structure)
        call = partial(torch.func.functional_call, module, state)
        return (
            call_densely(call, args, kwargs)
            if isinstance(module, nn.CTCLoss)
            else call(args, kwargs)
        )

    module.requires_grad_(requires_grad)
    state = dict([*module.named_parameters(), *module.named_buffers()])
    tensors = [t for t in map(tensor_of, leaves) if isinstance(t, Tensor)]
    return SampleInput(state, args=(tensors, forward, module.training))


def run(
    state: dict[str, Tensor], tensors: list[Tensor], forward: Callable[..., object], training: bool
) -> object:
    """The mode is an argument only so that the check of writes tries a sample in each."""
    return forward(state, tensors)


def samples(info: ModuleInfo, dtype: torch.dtype, requires_grad: bool) -> Iterator[SampleInput]:
    for training in [True, False] if info.train_and_eval_differ else [True]:
        inputs = info.module_inputs_func(
            info, device="cpu", dtype=dtype, requires_grad=requires_grad, training=training
        )
        for sample in spread([s for s in inputs if s.forward_input], SAMPLES):
            arguments = sample.forward_input.args, sample.forward_input.kwargs
            yield as_sample(built(info, sample, dtype, training), arguments, requires_grad)


def entries() -> list[OpInfo]:
    return [
        entry(info.name, run, partial(samples, info), info.dtypes, has_gradients=True)
        for info in module_db
    ]
