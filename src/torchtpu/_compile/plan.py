"""Runs a captured graph as few calls into Go, with Python only for what no program can hold.

A segment is a run of nodes for one device. It is called as the op `torchtpu::graph`, whose
decomposition is those nodes, so Go traces it once for each signature and replays it from then on.
"""

import itertools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchtpu import _decompositions
from torchtpu._compile.graph import Graph, Node, Operator, Ref, refs_in, resolve, same
from torchtpu._runtime import command

# The values of a graph's inputs and nodes, by position.
Values = dict[int, Any]
Step = Callable[[Values], None]

_segments: weakref.WeakValueDictionary[int, "_Segment"] = weakref.WeakValueDictionary()
_ids = itertools.count()
_library = torch.library.Library("torchtpu", "FRAGMENT")
# The anchor brings a call with no other tensors to the device.
_library.define(
    "graph(Tensor anchor, int id, bool dynamic, Tensor[] operands, Tensor(a!)[] written, "
    "Scalar[] numbers) -> Tensor[]"
)
_graph_op = torch.ops.torchtpu.graph.default
_decompositions.OWN[_graph_op] = lambda _anchor, id, _dynamic, *lists: _segments[id].trace(*lists)


class _UntraceableError(Exception):
    def __init__(self, node: Node) -> None:
        self.node = node


def _reader(argument: Any) -> Callable[[Values], Any]:
    """Return a function that gives an argument with its references filled in."""
    if isinstance(argument, Ref):
        index = argument.index
        return lambda values: values[index]
    if isinstance(argument, list | tuple) and not all(isinstance(item, int) for item in argument):
        kind, readers = type(argument), list(map(_reader, argument))
        return lambda values: kind([read(values) for read in readers])
    if isinstance(argument, dict) and argument:
        named = {name: _reader(item) for name, item in argument.items()}
        return lambda values: {name: read(values) for name, read in named.items()}
    if isinstance(argument, Operator):
        argument = resolve(argument.name)
    elif isinstance(argument, Graph):
        plan = Plan(argument)
        argument = lambda *inputs: plan(inputs)  # noqa: E731
    return lambda _: argument


def _in_python(index: int, node: Node) -> Step:
    function, args, kwargs = _reader(node.target)({}), _reader(node.args), _reader(node.kwargs)

    def step(values: Values) -> None:
        values[index] = function(*args(values), **kwargs(values))

    return step


class _Segment:
    def __init__(self, nodes: dict[int, Node], needed: set[int], is_dynamic: bool) -> None:
        self.nodes, self.needed, self.is_dynamic = nodes, needed, is_dynamic
        self.id = next(_ids)
        _segments[self.id] = self
        self.anchor: torch.Tensor | None = None
        self.parts: list[Step] | None = None
        self.written = list(dict.fromkeys(next(n.refs()) for n in nodes.values() if n.writes))
        taken = dict.fromkeys(ref for node in nodes.values() for ref in node.refs())
        self.inputs = [ref for ref in taken if ref not in nodes and ref not in self.written]
        # A program returns new tensors, so views that are needed later are taken again from those.
        wanted = set(needed)
        self.outputs: list[int] = []
        self.views: list[Step] = []
        for index, node in reversed(nodes.items()):
            if index in wanted and node.writes:
                self.views.insert(0, _in_python(index, Node(same, node.args[:1], {})))
            elif index in wanted and node.is_view:
                self.views.insert(0, _in_python(index, node))
                wanted.update(node.refs())
            elif index in wanted:
                self.outputs.insert(0, index)
        self.steps = [_in_python(index, node) for index, node in nodes.items()]

    def __call__(self, values: Values) -> None:
        if self.parts is None:
            try:
                return self.launch(values)
            except _UntraceableError as error:
                # It reads values on the host, falls back, or has an error to raise.
                self.parts = _steps(self.nodes, self.needed, self.is_dynamic, error.node.target)
        for part in self.parts:
            part(values)

    def launch(self, values: Values) -> None:
        inputs = [values[index] for index in self.inputs]
        if self.anchor is None:
            self.prepare(inputs)
        operands = [inputs[i] for i in self.operands]
        for i in self.on_host:
            # As a tensor on the device, its value is no part of the signature.
            operands[i] = self.anchor.new_full((), operands[i].item(), dtype=operands[i].dtype)  # type: ignore[union-attr]
        written = [values[index] for index in self.written]
        numbers = [inputs[i] for i in self.numbers]
        results = _graph_op(self.anchor, self.id, self.is_dynamic, operands, written, numbers)
        values.update(zip(self.outputs, results, strict=True))
        for view in self.views:
            view(values)

    def prepare(self, inputs: list[Any]) -> None:
        for index, value in zip(self.inputs, inputs, strict=True):
            if not isinstance(value, torch.Tensor | int | float | complex):
                raise _UntraceableError(next(n for n in self.nodes.values() if index in n.refs()))
        self.operands = [i for i, value in enumerate(inputs) if isinstance(value, torch.Tensor)]
        self.numbers = [i for i, value in enumerate(inputs) if not isinstance(value, torch.Tensor)]
        self.on_host = [place for place, i in enumerate(self.operands) if inputs[i].is_cpu]
        self.anchor = torch.empty(0, device=next(iter(self.nodes.values())).device)

    def trace(self, operands: list[Any], written: list[Any], numbers: list[Any]) -> list[Any]:
        places = [*(self.inputs[i] for i in self.operands + self.numbers), *self.written]
        values = dict(zip(places, [*operands, *numbers, *written], strict=True))
        scope = ""
        for node, step in zip(self.nodes.values(), self.steps, strict=True):
            if node.scope != scope:
                command("set_trace_scope", scope=(scope := node.scope))
            try:
                step(values)
            except Exception as error:
                if not _decompositions.is_refusal(error):
                    raise
                raise _UntraceableError(node) from error
        for index in self.outputs:
            if not isinstance(values[index], torch.Tensor):
                while self.nodes[index].target is operator.getitem:
                    index = next(self.nodes[index].refs())
                raise _UntraceableError(self.nodes[index])
        return [values[index] for index in self.outputs]


def _steps(
    nodes: dict[int, Node], needed: set[int], is_dynamic: bool, apart: object = None
) -> list[Step]:
    """Group nodes into segments. Those whose target is `apart` run in Python, as others must."""
    groups: list[dict[int, Node] | int] = []
    segment: dict[int, Node] = {}

    def end_segment() -> None:
        nonlocal segment
        if segment:
            groups.append(segment)
        segment = {}

    for index, node in nodes.items():
        first = next(iter(segment.values()), node)
        # The items of a result that Python holds are for Python to pick.
        picks = node.target is operator.getitem and next(node.refs()) not in segment
        if node.device is not None and node.target != apart and not picks:
            if node.device != first.device:
                end_segment()
            segment[index] = node
            continue
        follows = any(ref in segment for ref in node.refs())
        if follows or not node.is_pure or any(earlier.writes for earlier in segment.values()):
            end_segment()
        groups.append(index)
    end_segment()

    steps, needed = [], set(needed)
    for group in reversed(groups):
        if isinstance(group, int):
            steps.append(_in_python(group, nodes[group]))
            needed.update(nodes[group].refs())
        else:
            steps.append(_Segment(group, needed & group.keys(), is_dynamic))
            needed.update(ref for node in group.values() for ref in node.refs())
    return steps[::-1]


class Plan:
    def __init__(self, graph: Graph) -> None:
        nodes = dict(enumerate(graph.nodes, graph.inputs))
        self.steps = _steps(nodes, set(refs_in(graph.outputs)), graph.is_dynamic)
        self.outputs = _reader(graph.outputs)

    def __call__(self, inputs: Sequence[Any]) -> Any:
        values = dict(enumerate(inputs))
        for step in self.steps:
            step(values)
        return self.outputs(values)
