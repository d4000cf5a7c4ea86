"""A program as data, and as Python. The text that the fuzzer runs is the text that it reports."""

import dataclasses
import textwrap
from collections.abc import Iterable

PRELUDE = '''\
import contextlib
from math import inf, nan

import torch
import torch.nn.functional as F


def tensor(values, shape, dtype):
    """Repeat the values until they fill the shape."""
    cycle = torch.tensor(values, dtype=dtype if dtype.is_floating_point else torch.int64)
    places = torch.arange(torch.Size(shape).numel()).view(shape) % len(values)
    return cycle[places].to(dtype, copy=True)


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def compiled(function, device, **options):
    return function if device == "cpu" else torch.compile(function, **options)


def backward(results):
    roots = [result for result in results if result.grad_fn]
    weights = [tensor([1, -0.75, 0, 2.5, 0.3], x.shape, x.dtype).to(x.device) for x in roots]
    torch.autograd.backward(roots, weights)


def read(**results):
    """Return the layout and the values of each result."""
    seen = {}
    for name, x in results.items():
        if x is not None:
            strides = [s for s, size in zip(x.stride(), x.shape) if size > 1 and x.numel()]
            layout = x.dtype, list(x.shape), strides, x.requires_grad
            seen[name] = layout, x.detach().cpu().flatten()
    return seen
'''

LAYOUTS = ("contiguous", "transposed", "strided", "offset", "expanded")


@dataclasses.dataclass(frozen=True)
class Input:
    name: str
    values: tuple[float, ...]
    shape: tuple[int, ...]
    dtype: str
    layout: str = "contiguous"
    alias_of: str = ""
    """An earlier input whose memory this one shares, in place of having its own."""

    def text(self) -> str:
        if self.alias_of:
            return f"{self.alias_of}.detach()"
        shape, view = self.shape, ""
        if self.layout == "transposed" and len(shape) > 1:
            shape, view = (*shape[:-2], shape[-1], shape[-2]), ".mT"
        elif self.layout == "strided":
            shape, view = (*shape, 2), "[..., 1]"
        elif self.layout == "offset":
            shape, view = (2, *shape), "[1]"
        elif self.layout == "expanded" and shape:
            shape, view = shape[1:], f".expand({shape})"
        return f"tensor({list(self.values)}, {shape}, torch.{self.dtype}).to(device){view}"


@dataclasses.dataclass(frozen=True)
class Step:
    name: str
    template: str
    arguments: dict[str, str]
    """The text for each of the template's holes."""
    mode: str = ""

    def text(self) -> str:
        return _within([self.mode], f"{self.name} = {self.template.format(**self.arguments)}")

    def with_arguments(self, changes: dict[str, str]) -> "Step":
        return dataclasses.replace(self, arguments=self.arguments | changes)


@dataclasses.dataclass(frozen=True)
class Program:
    inputs: tuple[Input, ...] = ()
    steps: tuple[Step, ...] = ()
    hidden: frozenset[str] = frozenset()
    """Results that die unread, so that the compiler is free to fuse them away."""
    modes: tuple[str, ...] = ()
    backward: bool = False
    compile_options: str = ""
    """The keywords of `torch.compile`, or nothing to run eagerly."""

    def names(self) -> list[str]:
        return [x.name for x in self.inputs] + [step.name for step in self.steps]

    def used(self) -> set[str]:
        """Return the text of every argument, which includes each name that something refers to."""
        arguments = {text for step in self.steps for text in step.arguments.values()}
        return arguments | {x.alias_of for x in self.inputs}

    def with_step(self, step: Step) -> "Program":
        steps = tuple(step if old.name == step.name else old for old in self.steps)
        return dataclasses.replace(self, steps=steps)

    def with_input(self, new: Input) -> "Program":
        inputs = tuple(new if old.name == new.name else old for old in self.inputs)
        return dataclasses.replace(self, inputs=inputs)

    def text(self, name: str) -> str:
        """Return a function that takes a device's name, and returns what `read` does."""
        inputs = [x.name for x in self.inputs]
        # Only a result that another step uses can be hidden, or its step would go unchecked.
        hidden = self.hidden & self.used()
        shown = [step.name for step in self.steps if step.name not in hidden]
        parameters, results = ", ".join(inputs), f"[{', '.join(shown)}]"
        body = "\n".join([*(step.text() for step in self.steps), f"return {results}"])
        lines = [f"{x.name} = {x.text()}" for x in self.inputs]
        observed = [f"{x}={x}" for x in shown + inputs]
        if self.backward:
            lines += [f"{x}.requires_grad_({x}.is_floating_point())" for x in inputs]
            observed += [f"{x}_grad={x}.grad" for x in inputs]
        callee = "body"
        if self.compile_options:
            callee = f"compiled(body, device, {self.compile_options})"
        run = [f"{results} = {callee}({parameters})"]
        run += [f"backward({results})"] * self.backward
        run += [f"return read({', '.join(observed)})"]
        lines = [_block(f"def body({parameters})", body), "", *lines]
        lines.append(_within(self.modes, "\n".join(run)))
        return _block(f"def {name}(device)", "\n".join(lines)) + "\n"


def _block(head: str, body: str) -> str:
    return f"{head}:\n{textwrap.indent(body, '    ')}"


def _within(modes: Iterable[str], body: str) -> str:
    managers = ", ".join(filter(None, modes))
    return _block(f"with {managers}", body) if managers else body
