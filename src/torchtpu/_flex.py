"""Hands flex attention to Go's rule, with the user's functions traced on one tile of scores."""

import contextvars
import hashlib
import io
import itertools
import operator
import pickle
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from torchtpu import _decompositions
from torchtpu._libraries import lasting_library

# `functions` names the user's, and `scores` to `columns` are placeholders for their inputs.
_ARGUMENTS = (
    "Tensor[] captured, int[] numbers, Tensor scores, Tensor to_scores, Tensor batches, "
    "Tensor heads, Tensor rows, Tensor columns, str functions, Tensor query, Tensor key, "
    "Tensor value, float scale, int[] block_sizes, Tensor kv_num_blocks, Tensor kv_indices, "
    "Tensor? full_kv_num_blocks, Tensor? full_kv_indices"
)
_RESULTS = "Tensor out, Tensor logsumexp, Tensor grad_out, Tensor? grad_logsumexp"
_library = lasting_library("torchtpu", "FRAGMENT")
# An op takes no callables, so those of the call under way wait here in case Go asks for a trace.
_tracer: contextvars.ContextVar[Callable[..., list[Tensor]]] = contextvars.ContextVar("tracer")
_serials = itertools.count()
_serial_of = WeakIdKeyDictionary()
_contents: weakref.WeakKeyDictionary[GraphModule, tuple[str, list[Tensor]]] = (
    weakref.WeakKeyDictionary()
)


@dataclass(frozen=True)
class Function:
    """A score_mod, a mask_mod or the derivative of a score_mod, with all that it depends on."""

    run: Callable[..., Any]
    digest: str
    """Functions with one digest compute the same from their arguments and constants."""
    constants: list[Tensor]
    outputs: Any
    """It has None where the function's result has."""


class _Encoder(pickle.Pickler):
    """Encodes every field of a graph, except the values of its tensors, which it lists apart."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        # Equal graphs then get equal bytes, whichever of their parts are the same object.
        self.fast = True
        self.constants: list[Tensor] = []

    def persistent_id(self, part: Any) -> Any:
        if isinstance(part, Tensor):
            self.constants.append(part)
            return "tensor"
        if isinstance(part, GraphModule):
            return [_fields_of(node, part) for node in part.graph.nodes]
        if isinstance(part, Node):
            return part.name
        if callable(part) and type(part).__weakrefoffset__:
            # Two functions may bear one name, and an address may be used again.
            return _serial_of.setdefault(part, next(_serials))
        return None


def _fields_of(node: Node, module: GraphModule) -> tuple[object, ...]:
    is_attribute = node.op in ("get_attr", "call_module")
    target = operator.attrgetter(str(node.target))(module) if is_attribute else node.target
    return node.name, node.op, target, node.args, node.kwargs


def content_of(graph: object) -> tuple[str, list[Tensor]]:
    """Return the digest of a graph, and the tensors that it holds, in the order of their uses."""
    file = io.BytesIO()
    (encoder := _Encoder(file)).dump(graph)
    return hashlib.sha256(file.getvalue()).hexdigest(), encoder.constants


class _Swapping(TorchFunctionMode):
    """A trace knows only stand-ins, so they take the place of a function's constants."""

    def __init__(self, stand_ins: dict[int, Tensor]) -> None:
        super().__init__()
        self.swap = lambda tensor: stand_ins.get(id(tensor), tensor)

    def __torch_function__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, self.swap, (args, kwargs or {}))
        return op(*args, **kwargs)


def _over_tile(function: Callable[..., Any], tiles: int, out_dims: Any = 0) -> Callable[..., Any]:
    """Map a function of four indices and some numbers over four vectors and as many tiles."""
    for mapped in reversed(range(4)):
        in_dims = (*(0 if dim == mapped else None for dim in range(4)), *[0] * tiles)
        function = torch.vmap(function, in_dims, out_dims)
    return function


def _call(
    op: Any,
    inputs: tuple[Tensor, Tensor, Tensor],
    functions: list[Function],
    block_mask: tuple[Any, ...],
    scale: float,
    captured: tuple[Sequence[Any], Sequence[Any]],
    *results: Tensor | None,
) -> list[Tensor]:
    """The functions are score_mod, mask_mod and, in a backward pass, the first one's derivative."""
    constants = [constant for function in functions for constant in function.constants]
    # A tensor that is used twice gets one stand-in, so the trace depends on which are the same.
    places = {id(constant): place for place, constant in enumerate(constants)}
    aliases = [places[id(constant)] for constant in constants]
    is_tensor = [[isinstance(value, Tensor) for value in values] for values in captured]

    def trace(tensors: list[Tensor], numbers: list[int], *tile: Tensor) -> list[Tensor]:
        # Importing this imports Dynamo, which flex attention has done by now.
        from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

        scores, to_scores, *indices = tile
        swapping = _Swapping({key: tensors[place] for key, place in places.items()})
        sources = iter(numbers), iter(tensors[len(constants) :])
        of_score, of_mask = ([next(sources[kind]) for kind in kinds] for kinds in is_tensor)

        def modify(*at: Tensor) -> Any:
            return functions[0].run(at[4], *at[:4], *of_score)

        def differentiate(*at: Tensor) -> tuple[Tensor, ...]:
            gradients = functions[2].run(at[4], *at[:4], at[5], *of_score)
            return gradients[0], *(g for g in gradients[5:] if g is not None)

        with swapping, TransformGetItemToIndex():
            outputs = [
                _over_tile(modify, 1)(*indices, scores),
                _over_tile(lambda *at: functions[1].run(*at, *of_mask), 0)(*indices),
            ]
            if results:
                # PyTorch's derivative sums over the tile for each captured tensor.
                out_dims = (0, *(None for g in functions[2].outputs[5:] if g is not None))
                outputs += _over_tile(differentiate, 2, out_dims)(*indices, scores, to_scores)
        return outputs

    query, values = inputs[0], [*captured[0], *captured[1]]
    score = query.new_empty((), dtype=torch.promote_types(query.dtype, torch.float32))
    token = _tracer.set(trace)
    try:
        outputs: list[Tensor] = op(
            [*constants, *(value for value in values if isinstance(value, Tensor))],
            [value for value in values if not isinstance(value, Tensor)],
            *[score] * 2,
            *[query.new_empty((), dtype=torch.int32)] * 4,
            repr([is_tensor, aliases, *(function.digest for function in functions)]),
            *inputs,
            scale,
            block_mask[-3:-1],
            *block_mask[2:6],
            *results,
        )
    finally:
        _tracer.reset(token)
    return outputs


def forward(*arguments: Any) -> tuple[Tensor, ...]:
    """Take the arguments of PyTorch's operator, with a Function for each callable."""
    query, key, value, score_mod, block_mask, scale, _options, of_score, of_mask = arguments
    op, functions = torch.ops.torchtpu.flex_attention, [score_mod, block_mask[-1]]
    return tuple(_call(op, (query, key, value), functions, block_mask, scale, (of_score, of_mask)))


def backward(*arguments: Any) -> tuple[Any, ...]:
    """Take the arguments of PyTorch's backward operator, with a Function for each callable."""
    query, key, value, out, log_sums, grad, to_log_sums, score_mod, derivative = arguments[:9]
    block_mask, scale, _options, of_score, of_mask = arguments[9:]
    gradients = _call(
        torch.ops.torchtpu.flex_attention_backward,
        (query, key, value),
        [score_mod, block_mask[-1], derivative],
        block_mask,
        scale,
        (of_score, of_mask),
        *(out, log_sums, torch.zeros_like(out) if grad is None else grad, to_log_sums),
    )
    computed = iter(gradients[3:])
    to_captured = (
        None if output is None else next(computed).to(tensor.dtype)
        for output, tensor in zip(derivative.outputs[5:], of_score, strict=True)
    )
    return *gradients[:3], tuple(to_captured)


def _function_of(module: GraphModule) -> Function:
    if module not in _contents:
        _contents[module] = content_of(module)
    return Function(module, *_contents[module], module.graph.find_nodes(op="output")[0].args[0])


def _for_graphs(ours: Callable[..., Any], dense: Callable[..., Any], count: int) -> Any:
    """Dynamo has made a graph of each callable, unless the user is debugging them.

    A closure's behaviour may change from call to call, so that case is left to PyTorch.
    """

    def attend(*arguments: Any) -> Any:
        callables = [leaf for leaf in tree_leaves(arguments) if callable(leaf)]
        if len(callables) != count or not all(isinstance(f, GraphModule) for f in callables):
            return dense(*arguments)
        return ours(*tree_map_only(GraphModule, _function_of, arguments))

    return attend


def register(operators: ModuleType) -> None:
    """Take the module that defines PyTorch's two operators."""
    _library.define(f"flex_attention({_ARGUMENTS}) -> Tensor[]")
    _library.define(f"flex_attention_backward({_ARGUMENTS}, {_RESULTS}) -> Tensor[]")
    for op in (torch.ops.torchtpu.flex_attention, torch.ops.torchtpu.flex_attention_backward):
        _decompositions.OWN[op.default] = lambda *arguments: _tracer.get()(*arguments[:8])
    key = torch._C.DispatchKey.PrivateUse1
    operators.flex_attention.py_impl(key)(_for_graphs(forward, operators.sdpa_dense, 2))
    operators.flex_attention_backward.py_impl(key)(
        _for_graphs(backward, operators.sdpa_dense_backward, 3)
    )
