"""Callables whose forward and backward passes are each one replay, within an eager step.

The graphs' static tensors never leave this module. A call that the graphs would get wrong, since
something has changed that they take for granted, runs the plain callable instead.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from torchtpu.tpu.graphs import Pool, TPUGraph, graph, is_current_stream_capturing

_Function = Callable[..., Any]


def _needs_grad(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _cloned(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _memory_of(tensors: Sequence[Any]) -> list[int]:
    return [t.untyped_storage().data_ptr() for t in tensors if isinstance(t, Tensor) and t.numel()]


def _leaves_behind(outputs: list[Any]) -> list[Tensor]:
    """Return the tensors that a backward pass from some outputs would give gradients."""
    nodes = {each.grad_fn: None for each in outputs if _needs_grad(each) and each.grad_fn}
    waiting = list(nodes)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is not None and node not in nodes:
                nodes[node] = None
                waiting.append(node)
    return [node.variable for node in nodes if isinstance(node, torch._C._functions.AccumulateGrad)]


@contextlib.contextmanager
def _leaving_no_trace(buffers: list[Tensor]) -> Iterator[None]:
    """A warm-up must not count in a batch norm's statistics, or use up random numbers."""
    saved = [(each, each.clone()) for each in buffers if not nn.parameter.is_lazy(each)]
    with torch.random.fork_rng([torch.accelerator.current_device_index()], device_type="tpu"):
        yield
    with torch.no_grad():
        for buffer, earlier in saved:
            if buffer.shape == earlier.shape:
                buffer.copy_(earlier)


class _Graphed:
    """A function, or a module's `forward`, with its two graphs and their static tensors."""

    def __init__(self, function: _Function, sample: Sequence[Any], allows_unused: bool) -> None:
        self.modules = list(function.modules()) if isinstance(function, nn.Module) else []
        plain = function.forward if isinstance(function, nn.Module) else function
        self.plain: _Function = plain.plain if isinstance(plain, _Graphed) else plain
        samples, self.signature = tree_flatten(tuple(sample))
        if not all(isinstance(each, Tensor) for each in samples):
            raise TypeError("the sample arguments of a graphed callable must all be tensors")
        self.arguments = [x.detach().clone().requires_grad_(x.requires_grad) for x in samples]
        self.allows_unused = allows_unused
        self.forward, self.backward = TPUGraph(), TPUGraph()
        # Each forward replay overwrites what the one before saved for its backward pass.
        self.forward_replays = 0
        self.is_faithful = True

    def __reduce__(self) -> tuple[Any, ...]:
        """The graphs read the original's tensors, so a copy is the plain callable."""
        return operator.getitem, ((self.plain,), 0)

    def held(self, *kinds: str) -> list[Tensor]:
        tables = (getattr(module, kind) for module in self.modules for kind in kinds)
        return [each for table in tables for each in table.values() if each is not None]

    def assumptions(self) -> list[object]:
        """Return what the graphs take for granted, other than gradients and their arguments."""
        tensors = [*self.held("_parameters", "_buffers"), *self.leaves]
        return [
            torch.is_autocast_enabled("tpu") and torch.get_autocast_dtype("tpu"),
            [(module.training, *module._modules.values()) for module in self.modules],
            [(id(each), each.data_ptr()) for each in tensors],
        ]

    def run(self) -> tuple[list[Tensor], list[Any]]:
        """Return what the callable was passed, and its outputs. It may change the former."""
        passed = [each.clone() for each in self.arguments]
        self.versions = [each._version for each in passed]
        outputs, self.structure = tree_flatten(self.plain(*tree_unflatten(passed, self.signature)))
        # A function may use tensors that are no module's parameters.
        found = [*self.held("_parameters"), *_leaves_behind(outputs)]
        own = set(map(id, self.arguments))
        self.leaves = list({id(each): each for each in found if id(each) not in own}.values())
        return passed, outputs

    def gradients(self, outputs: list[Any], seeds: list[Tensor]) -> list[Tensor | None]:
        """Return a gradient for each input, given one for each output that needs it."""
        inputs = self.arguments + self.leaves
        wanted = list(filter(_needs_grad, inputs))
        if not seeds or not wanted:
            return [None] * len(inputs)
        roots = list(filter(_needs_grad, outputs))
        found = iter(torch.autograd.grad(roots, wanted, seeds, allow_unused=self.allows_unused))
        return [next(found) if _needs_grad(each) else None for each in inputs]

    def warm_up(self) -> None:
        _, outputs = self.run()
        self.gradients(outputs, [torch.zeros_like(each) for each in outputs if _needs_grad(each)])

    def capture(self, warm_ups: int, pool: Pool | None, error_mode: str) -> None:
        at_first = [dict(module._buffers) for module in self.modules]
        with _leaving_no_trace(self.held("_buffers")):
            for _ in range(warm_ups):
                self.warm_up()
        warm = [dict(module._buffers) for module in self.modules]
        with graph(self.forward, pool, capture_error_mode=error_mode):
            passed, outputs = self.run()
            self.changed = {i: x for i, x in enumerate(passed) if x._version != self.versions[i]}
            self.note_aliases(passed, outputs)
            # Whatever is still held when a capture ends is an output of its graph.
            del passed
        self.seeds = [torch.empty_like(each) if _needs_grad(each) else None for each in outputs]
        with graph(self.backward, pool, capture_error_mode=error_mode):
            self.grads = self.gradients(outputs, [s for s in self.seeds if s is not None])
        self.outputs = [each.detach() if isinstance(each, Tensor) else each for each in outputs]

        self.is_faithful &= all(each.device.type == "tpu" for each in self.arguments)
        self.is_faithful &= not any(each.requires_grad for each in self.changed.values())
        # A replay cannot assign a new tensor to a buffer's name.
        for module, first, before in zip(self.modules, at_first, warm, strict=True):
            for name in [n for n, each in before.items() if module._buffers.get(n) is not each]:
                module._buffers[name], self.is_faithful = first.get(name), False
        self.assumed = self.assumptions()
        inputs = self.arguments + self.leaves
        self.has_gradient = [each.requires_grad and torch.is_grad_enabled() for each in inputs]

    def note_aliases(self, passed: list[Tensor], outputs: list[Any]) -> None:
        """An output may be an input itself, or an earlier output. No graph can return a view."""
        inputs = [*passed, *self.leaves, *self.held("_buffers")]
        places = {id(each): i for i, each in reversed(list(enumerate(inputs + outputs)))}
        self.places = [places[id(each)] for each in outputs]
        made = [each for each, at in zip(outputs, self.places, strict=True) if at >= len(inputs)]
        self.is_faithful &= set(_memory_of(inputs)).isdisjoint(_memory_of(made))

    def serves(self, given: list[Any]) -> bool:
        if not self.is_faithful or is_current_stream_capturing():
            return False
        if self.assumptions() != self.assumed:
            return False
        pairs = zip(self.arguments, given, strict=True)
        if not all(isinstance(each, Tensor) and each.device == x.device for x, each in pairs):
            return False
        if self.changed and len(set(memory := _memory_of(given))) < len(memory):
            return False
        needs = zip(given + self.leaves, self.has_gradient, strict=True)
        return not torch.is_grad_enabled() or all(has or not x.requires_grad for x, has in needs)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        given, signature = tree_flatten(arguments)
        if named or signature != self.signature or not self.serves(given):
            return self.plain(*arguments, **named)
        outputs = _Replay.apply(self, *given, *self.leaves)
        for i, changed in self.changed.items():
            given[i].copy_(changed)
        everything = [*given, *self.leaves, *self.held("_buffers"), *outputs]
        return tree_unflatten([everything[place] for place in self.places], self.structure)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphed: _Graphed, *inputs: Tensor) -> tuple[Any, ...]:
        for static, given in zip(graphed.arguments, inputs, strict=False):
            if given.shape != static.shape or given.dtype != static.dtype:
                raise RuntimeError(
                    f"a graphed callable was captured for a {static.dtype} tensor of size "
                    f"{list(static.shape)}, but got a {given.dtype} one of size {list(given.shape)}"
                )
            static.copy_(given)
        graphed.forward.replay()
        graphed.forward_replays += 1
        ctx.graphed, ctx.replay = graphed, graphed.forward_replays
        # The backward graph reads the parameters as they are by then, so autograd must watch them.
        ctx.save_for_backward(*graphed.leaves)
        outputs = tuple(map(_cloned, graphed.outputs))
        plain = (each for each, seed in zip(outputs, graphed.seeds, strict=True) if seed is None)
        ctx.mark_non_differentiable(*(each for each in plain if isinstance(each, Tensor)))
        return outputs

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor) -> tuple[Tensor | None, ...]:
        graphed, _checked = ctx.graphed, ctx.saved_tensors
        if torch.is_grad_enabled():
            raise RuntimeError("a graphed callable has no second derivative, so no create_graph")
        if ctx.replay != graphed.forward_replays:
            raise RuntimeError(
                "a graphed callable was called again before this backward pass, which "
                "overwrote what it had saved. Graph it once for each call in a step."
            )
        for static, given in zip(graphed.seeds, seeds, strict=True):
            if static is not None:
                static.copy_(given)
        graphed.backward.replay()
        return None, *map(_cloned, graphed.grads)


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
    """
    if torch.is_autocast_enabled("tpu") and torch.is_autocast_cache_enabled():
        raise RuntimeError(
            "make_graphed_callables needs autocast's cache_enabled=False, "
            "or a graph would keep using the casts of today's weights"
        )
    is_several = isinstance(callables, tuple)
    functions = callables if isinstance(callables, tuple) else (callables,)
    samples = sample_args if is_several else (sample_args,)
    for module in (function for function in functions if isinstance(function, nn.Module)):
        if module._forward_pre_hooks or module._forward_hooks or module._backward_hooks:
            raise RuntimeError("a module must have no hooks when it is graphed: add them after")
    made = [_Graphed(*each, allow_unused_input) for each in zip(functions, samples, strict=True)]
    for graphed in made:
        graphed.capture(num_warmup_iters, pool, capture_error_mode)
    results: list[_Function] = []
    for function, graphed in zip(functions, made, strict=True):
        if isinstance(function, nn.Module):
            function.forward = graphed
        results.append(function if isinstance(function, nn.Module) else graphed)
    return tuple(results) if is_several else results[0]
