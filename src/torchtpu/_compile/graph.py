"""A captured graph as plain data, which can be pickled and needs no fake tensors."""

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx
from torch._library.fake_class_registry import FakeScriptObject
from torch._ops import OperatorBase, OpOverload
from torch.utils._pytree import tree_leaves

from torchtpu import _decompositions, _flex
from torchtpu._compile import control_flow, random
from torchtpu.tpu.profiler import ANNOTATION

_aten = torch.ops.aten
# These see a tensor's whole storage, which a stand-in does not have.
_ON_STORAGES = ("as_strided", "set", "resize", "sym_storage_offset", "sym_stride")


def _untracked_reshape(tensor: torch.Tensor, sizes: list[int]) -> Any:
    """Autograd must not see a view, or it would forbid changing the graph's output in place."""
    return _aten._unsafe_view.default(tensor.reshape(sizes), sizes)


# A view may not be possible, where PyTorch's guess at some strides is not what the rule gives.
_RESHAPES: dict[object, object] = {
    _aten.view.default: _aten.reshape.default,
    _aten._unsafe_view.default: _untracked_reshape,
}
# These take functions, which Go traces.
_CALLERS: dict[str, Callable[..., Any]] = control_flow.STAND_INS | {
    "higher_order.flex_attention": _flex.forward,
    "higher_order.flex_attention_backward": _flex.backward,
}
_STAND_INS = random.STAND_INS | _CALLERS


@dataclass(frozen=True)
class Ref:
    """The value of the input or node at a position. Inputs come first."""

    index: int


@dataclass(frozen=True)
class Operator:
    name: str


@dataclass(frozen=True)
class Node:
    target: Operator | Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    device: torch.device | None = None
    """Set if the node may be recorded as part of one program for that device."""
    is_view: bool = False
    writes: bool = False
    """Whether it changes, and returns, its first argument."""
    is_pure: bool = False
    """Whether it may run before earlier nodes that it takes nothing from."""
    scope: str = ""

    def refs(self) -> Iterator[int]:
        return refs_in([self.args, self.kwargs])


@dataclass(frozen=True)
class Graph:
    inputs: int
    nodes: list[Node]
    outputs: Any
    is_dynamic: bool


@dataclass(frozen=True)
class Callee:
    """A function that an op takes. It runs within a trace, so its nodes form no segments."""

    graph: Graph
    is_pure: bool


def refs_in(arguments: Any) -> Iterator[int]:
    return (leaf.index for leaf in tree_leaves(arguments) if isinstance(leaf, Ref))


@functools.cache
def resolve(name: str) -> Callable[..., Any]:
    function: Callable[..., Any] = operator.attrgetter(name)(torch.ops)
    return function


def same(value: Any) -> Any:
    return value


def _name_of(op: OperatorBase) -> str:
    return str(op) if isinstance(op, OpOverload) else f"higher_order.{op.name()}"


def _tensors(nodes: list[fx.Node]) -> list[torch.Tensor]:
    values = tree_leaves([node.meta.get("val") for node in nodes])
    return [value for value in values if isinstance(value, torch.Tensor)]


def _is_caller(op: object) -> bool:
    return isinstance(op, OperatorBase) and _name_of(op) in _CALLERS


def _is_traceable(node: fx.Node) -> bool:
    op = node.target
    if isinstance(op, OpOverload) and op.name() in _decompositions.TRACEABLE:
        return True
    if not isinstance(op, OpOverload) or op.namespace not in ("aten", "prims", "torchtpu"):
        return _is_caller(op)
    if op._opname.startswith(_ON_STORAGES) or (op._schema.returns and not _tensors([node])):
        return False
    writes_input = op is _aten.copy_.default and node.all_input_nodes[0].op == "placeholder"
    return writes_input or not op._schema.is_mutable


def _device_of(node: fx.Node) -> torch.device | None:
    """A CPU tensor with no dimensions is a number, and may take part."""
    if node.target is operator.getitem:
        return _device_of(node.all_input_nodes[0])
    if not _is_traceable(node):
        return None
    operands = [t for t in _tensors(node.all_input_nodes) if not t.is_cpu or t.dim() > 0]
    tensors = _tensors([node]) + operands
    devices = {tensor.device for tensor in tensors}
    is_plain = all(t.layout == torch.strided and t.dtype != torch.complex32 for t in tensors)
    return devices.pop() if is_plain and [d.type for d in devices] == ["tpu"] else None


def _is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    return isinstance(node.target, OpOverload) and (node.target.is_view or node.target in _RESHAPES)


def _is_pure(op: Any) -> bool:
    if not isinstance(op, OpOverload):
        return not isinstance(op, OperatorBase)
    draws = torch.Tag.nondeterministic_seeded in op.tags
    return op.namespace in ("aten", "prims") and not op._schema.is_mutable and not draws


def _has_no_effect(function: fx.GraphModule) -> bool:
    graphs = (each.graph for each in function.modules() if isinstance(each, fx.GraphModule))
    ops = (node.target for graph in graphs for node in graph.nodes)
    return all(
        _is_pure(op) or _is_caller(op) or getattr(op, "namespace", "") == "torchtpu" for op in ops
    )


def _scope_of(node: fx.Node) -> str:
    notes = node.meta.get("custom", {})
    return "/".join(name for key, name in notes.items() if str(key).startswith(ANNOTATION))


def _with_items(node: fx.Node) -> Iterator[fx.Node]:
    """A node's results are picked right after it, so that no segment ends in between."""
    yield node
    for user in node.users:
        if user.target is operator.getitem and user.all_input_nodes == [node]:
            yield from _with_items(user)


def from_fx(module: fx.GraphModule) -> Graph:
    inputs = module.graph.find_nodes(op="placeholder")
    *body, output = (node for node in module.graph.nodes if node.op != "placeholder")
    others = list(dict.fromkeys(item for node in body for item in _with_items(node)))
    refs = {node: Ref(index) for index, node in enumerate([*inputs, *others])}

    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(plain, value))
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, fx.GraphModule):
            return from_fx(value)
        if isinstance(value, OperatorBase):
            return _STAND_INS.get(_name_of(value), Operator(_name_of(value)))
        return refs[value] if isinstance(value, fx.Node) else value

    def attribute_of(node: fx.Node) -> Any:
        return operator.attrgetter(str(node.target))(module)

    def callee_or_same(node: fx.Node) -> Any:
        if node.op != "get_attr" or not isinstance(graph := plain(attribute_of(node)), Graph):
            return node
        nodes = [replace(n, device=None) for n in graph.nodes]
        return Callee(replace(graph, nodes=nodes), _has_no_effect(attribute_of(node)))

    def converted(node: fx.Node) -> Node:
        if node.op == "get_attr":
            return Node(same, (plain(attribute_of(node)),), {}, is_pure=True)
        op = node.target
        return Node(
            plain(_RESHAPES.get(op, op)),
            plain(fx.map_arg(node.args, callee_or_same) if _is_caller(op) else node.args),
            plain(node.kwargs),
            _device_of(node),
            is_view=_is_view(node),
            writes=op is _aten.copy_.default,
            is_pure=_is_pure(op),
            scope=_scope_of(node),
        )

    # Sizes and numbers that may change are inputs. So are objects such as a device mesh.
    fixed = torch.Tensor | FakeScriptObject
    is_dynamic = any(not isinstance(node.meta.get("val"), fixed) for node in inputs)
    return Graph(len(inputs), list(map(converted, others)), plain(output.args[0]), is_dynamic)
