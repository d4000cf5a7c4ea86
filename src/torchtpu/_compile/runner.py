"""Runs a captured graph as few calls into Go, with Python only for what no program can hold.

A segment is a run of nodes for one device. It is called as the op `torchtpu::graph`, whose
decomposition is those nodes, so Go traces it once for each signature and replays it from then on.
Go's package `segment` decides which nodes form one.
"""

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchtpu import _callees, _decompositions
from torchtpu._compile.graph import Callee, Graph, Node, Operator, Ref, refs_in, resolve, same
from torchtpu._functions import number_for
from torchtpu._libraries import lasting_library
from torchtpu._messages import NodeFacts, Part
from torchtpu._runtime import command
from torchtpu._shim import shim

# The values of a graph's inputs and nodes, by position.
Values = dict[int, Any]
# It runs a node or a segment, and adds the results to the values.
Action = Callable[[Values], None]

_segments: weakref.WeakValueDictionary[int, "_Segment"] = weakref.WeakValueDictionary()
_library = lasting_library("torchtpu", "FRAGMENT")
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
        runner = Runner(argument)
        argument = lambda *inputs: runner(inputs)  # noqa: E731
    elif isinstance(argument, Callee):
        argument = _function_of(argument.graph, argument.is_pure)
    return lambda _: argument


def _function_of(graph: Graph, is_pure: bool) -> _callees.Function:
    run = _reader(graph)({})
    return _callees.Function(run, *_callees.content_of(graph), graph.outputs, is_pure)


def _in_python(index: int, node: Node) -> Action:
    function, args, kwargs = _reader(node.target)({}), _reader(node.args), _reader(node.kwargs)

    def run(values: Values) -> None:
        values[index] = function(*args(values), **kwargs(values))

    return run


def _alias(index: int, node: Node) -> Action:
    """Take a view again, outside its segment. A write's value is the tensor that it changed."""
    return _in_python(index, Node(same, node.args[:1], {}) if node.writes else node)


class _Segment:
    def __init__(self, part: Part, nodes: dict[int, Node], is_dynamic: bool) -> None:
        self.nodes = {index: nodes[index] for index in part["nodes"]}
        self.inputs, self.written, self.outputs = part["inputs"], part["written"], part["outputs"]
        self.needed, self.is_dynamic = part["needed"], is_dynamic
        self.id = number_for(self)
        _segments[self.id] = self
        self.anchor: torch.Tensor | None = None
        self.parts: list[Action] | None = None
        self.aliases = [_alias(index, nodes[index]) for index in part["aliases"]]
        self.actions = [_in_python(index, node) for index, node in self.nodes.items()]

    def __call__(self, values: Values) -> None:
        if self.parts is None:
            try:
                return self.launch(values)
            except _UntraceableError as error:
                # It reads values on the host, falls back, or has an error to raise.
                self.parts = _actions(self.nodes, self.needed, self.is_dynamic, error.node.target)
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
        for alias in self.aliases:
            alias(values)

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
        for node, action in zip(self.nodes.values(), self.actions, strict=True):
            if node.scope != scope:
                scope = node.scope
                command("set_trace_scope", trace=shim().torchtpu_offered_trace(), scope=scope)
            try:
                action(values)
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


def _facts(index: int, node: Node, apart: object) -> NodeFacts:
    return {
        "id": index,
        "takes": list(node.refs()),
        "device": "" if node.device is None or node.target == apart else str(node.device),
        "picks": node.target is operator.getitem,
        "is_view": node.is_view,
        "writes": node.writes,
        "is_pure": node.is_pure,
    }


def _actions(
    nodes: dict[int, Node], needed: list[int], is_dynamic: bool, apart: object = None
) -> list[Action]:
    """Have Go group nodes into segments. Those whose target is `apart` run in Python."""
    facts = [_facts(index, node, apart) for index, node in nodes.items()]
    parts: list[Part] = command("group_nodes", nodes=facts, needed=needed)
    return [
        _Segment(part, nodes, is_dynamic)
        if part["is_segment"]
        else _in_python(part["nodes"][0], nodes[part["nodes"][0]])
        for part in parts
    ]


def _is_collective(node: Node) -> bool:
    return isinstance(node.target, Operator) and "c10d" in node.target.name.partition(".")[0]


class Runner:
    """A graph in the form in which it is called."""

    def __init__(self, graph: Graph) -> None:
        nodes = dict(enumerate(graph.nodes, graph.inputs))
        self.actions = _actions(nodes, list(refs_in(graph.outputs)), graph.is_dynamic)
        self.outputs = _reader(graph.outputs)
        # A program with collectives is never padded, so each size of a dynamic one would compile.
        joins = not graph.is_dynamic and any(map(_is_collective, graph.nodes))
        self.joins_on = {node.device.index for node in graph.nodes if joins and node.device}

    def __call__(self, inputs: Sequence[Any]) -> Any:
        for device in self.joins_on:
            command("mark_graph", device=device, on=True)
        try:
            return self.run(inputs)
        finally:
            for device in self.joins_on:
                command("mark_graph", device=device, on=False)

    def run(self, inputs: Sequence[Any]) -> Any:
        values = dict(enumerate(inputs))
        for action in self.actions:
            action(values)
        return self.outputs(values)
