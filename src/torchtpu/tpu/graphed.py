"""Callables whose forward and backward passes are each one replay, within an eager step."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from torchtpu.tpu.graphs import Pool, TPUGraph, graph

_Function = Callable[..., Any]


def _fill(static: Tensor, given: Tensor) -> None:
    if given.shape != static.shape or given.dtype != static.dtype:
        raise RuntimeError(
            f"a graphed callable was captured for a {static.dtype} tensor of size "
            f"{list(static.shape)}, but got a {given.dtype} one of size {list(given.shape)}"
        )
    if (given.data_ptr(), given.stride()) != (static.data_ptr(), static.stride()):
        static.copy_(given)


def _needs_grad(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


class _Passes:
    """The two graphs of one callable, with their static tensors."""

    def __init__(self, function: _Function, sample: Sequence[Any], allows_unused: bool) -> None:
        self.function, self.sample, self.allows_unused = function, sample, allows_unused
        self.arguments = tree_leaves(sample)
        if not all(isinstance(argument, Tensor) for argument in self.arguments):
            raise TypeError("the sample arguments of a graphed callable must all be tensors")
        self.parameters = list(function.parameters()) if isinstance(function, nn.Module) else []
        self.inputs = self.arguments + self.parameters
        self.forward, self.backward = TPUGraph(), TPUGraph()
        # Each forward replay overwrites what the one before saved for its backward pass.
        self.forward_replays = 0

    def gradients(self, outputs: list[Any], seeds: list[Tensor]) -> list[Tensor | None]:
        """Return a gradient for each input, given one for each output that needs it."""
        wanted = list(filter(_needs_grad, self.inputs))
        if not seeds or not wanted:
            return [None] * len(self.inputs)
        roots = list(filter(_needs_grad, outputs))
        found = iter(torch.autograd.grad(roots, wanted, seeds, allow_unused=self.allows_unused))
        return [next(found) if _needs_grad(each) else None for each in self.inputs]

    def warm_up(self) -> None:
        outputs = tree_leaves(self.function(*self.sample))
        self.gradients(outputs, [torch.zeros_like(each) for each in outputs if _needs_grad(each)])

    def capture(self, pool: Pool | None, error_mode: str) -> None:
        with graph(self.forward, pool, capture_error_mode=error_mode):
            outputs, self.structure = tree_flatten(self.function(*self.sample))
        self.seeds = [torch.empty_like(each) if _needs_grad(each) else None for each in outputs]
        with graph(self.backward, pool, capture_error_mode=error_mode):
            self.grads = self.gradients(outputs, [s for s in self.seeds if s is not None])
        self.outputs = [each.detach() if isinstance(each, Tensor) else each for each in outputs]

    def __call__(self, *arguments: Any) -> Any:
        given = tree_leaves(arguments)
        if len(given) != len(self.arguments):
            raise TypeError(
                f"a graphed callable was captured for {len(self.arguments)} tensors, "
                f"but got {len(given)}"
            )
        for sample, argument in zip(self.arguments, given, strict=True):
            if _needs_grad(argument) and not sample.requires_grad and torch.is_grad_enabled():
                raise RuntimeError(
                    "an argument of a graphed callable requires a gradient, but its sample did not"
                )
        return tree_unflatten(_Replay.apply(self, *given, *self.parameters), self.structure)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: _Passes, *inputs: Tensor) -> tuple[Any, ...]:
        for static, given in zip(passes.arguments, inputs, strict=False):
            _fill(static, given)
        passes.forward.replay()
        passes.forward_replays += 1
        ctx.passes, ctx.replay = passes, passes.forward_replays
        outputs = [each.detach() if isinstance(each, Tensor) else each for each in passes.outputs]
        plain = (each for each, seed in zip(outputs, passes.seeds, strict=True) if seed is None)
        ctx.mark_non_differentiable(*(each for each in plain if isinstance(each, Tensor)))
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *seeds: Tensor) -> tuple[Tensor | None, ...]:
        passes: _Passes = ctx.passes
        if ctx.replay != passes.forward_replays:
            raise RuntimeError(
                "a graphed callable was called again before this backward pass, which "
                "overwrote what it had saved. Graph it once for each call in a step."
            )
        for static, given in zip(passes.seeds, seeds, strict=True):
            if static is not None:
                _fill(static, given)
        passes.backward.replay()
        # Autograd sees that we hold these tensors too, and so never keeps one as a `.grad`.
        return None, *passes.grads


def _with_graphs(module: nn.Module, passes: _Passes) -> nn.Module:
    eager, was_training = module.forward, module.training

    def forward(*arguments: Any, **named: Any) -> Any:
        if module.training != was_training:
            return eager(*arguments, **named)
        if named:
            raise TypeError("a graphed module takes its arguments by position")
        return passes(*arguments)

    module.forward = forward
    return module


def make_graphed_callables(
    callables: _Function | tuple[_Function, ...],
    sample_args: tuple[Any, ...],
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    pool: Pool | None = None,
    capture_error_mode: str = "global",
) -> Any:
    """Return functions or modules that replay graphs. A module is changed in place.

    `sample_args` holds a callable's arguments, or one such tuple for each of a tuple of callables.
    They become the static inputs, so each call overwrites them.
    """
    if torch.is_autocast_enabled("tpu") and torch.is_autocast_cache_enabled():
        raise RuntimeError(
            "make_graphed_callables needs autocast's cache_enabled=False, "
            "or a graph would keep using the casts of today's weights"
        )
    is_several = isinstance(callables, tuple)
    functions = callables if isinstance(callables, tuple) else (callables,)
    graphed: list[_Function] = []
    all_passes = [
        _Passes(function, sample, allow_unused_input)
        for function, sample in zip(
            functions, sample_args if is_several else (sample_args,), strict=True
        )
    ]
    for module in (function for function in functions if isinstance(function, nn.Module)):
        if module._forward_pre_hooks or module._forward_hooks or module._backward_hooks:
            raise RuntimeError("a module must have no hooks when it is graphed: add them after")
    for passes in all_passes:
        for _ in range(num_warmup_iters):
            passes.warm_up()
        passes.capture(pool, capture_error_mode)
    for function, passes in zip(functions, all_passes, strict=True):
        graphed.append(
            _with_graphs(function, passes) if isinstance(function, nn.Module) else passes
        )
    return tuple(graphed) if is_several else graphed[0]
