"""Hands flex attention to Go's rule, with the user's functions traced on one tile of scores."""

import weakref
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves, tree_map_only

from torchtpu import _callees
from torchtpu._callees import Function

# `functions` names the user's, and `scores` to `columns` are placeholders for their inputs.
_ARGUMENTS = (
    "Tensor[] captured, int[] numbers, Tensor scores, Tensor to_scores, Tensor batches, "
    "Tensor heads, Tensor rows, Tensor columns, str functions, Tensor query, Tensor key, "
    "Tensor value, float scale, int[] block_sizes, Tensor kv_num_blocks, Tensor kv_indices, "
    "Tensor? full_kv_num_blocks, Tensor? full_kv_indices"
)
_RESULTS = "Tensor out, Tensor logsumexp, Tensor grad_out, Tensor? grad_logsumexp"
_contents: weakref.WeakKeyDictionary[GraphModule, tuple[str, list[Tensor]]] = (
    weakref.WeakKeyDictionary()
)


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
    constants = _callees.Constants(functions)
    is_tensor = [[isinstance(value, Tensor) for value in values] for values in captured]

    def trace(tensors: list[Tensor], numbers: list[int], *tile: Tensor) -> list[Tensor]:
        # Importing this imports Dynamo, which flex attention has done by now.
        from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

        scores, to_scores, *indices = tile
        sources = iter(numbers), iter(tensors[len(constants.tensors) :])
        of_score, of_mask = ([next(sources[kind]) for kind in kinds] for kinds in is_tensor)

        def modify(*at: Tensor) -> Any:
            return functions[0].run(at[4], *at[:4], *of_score)

        def differentiate(*at: Tensor) -> tuple[Tensor, ...]:
            gradients = functions[2].run(at[4], *at[:4], at[5], *of_score)
            return gradients[0], *(g for g in gradients[5:] if g is not None)

        with constants.swapped_for(tensors), TransformGetItemToIndex():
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
    return _callees.call(
        op,
        trace,
        [*constants.tensors, *(value for value in values if isinstance(value, Tensor))],
        [value for value in values if not isinstance(value, Tensor)],
        *[score] * 2,
        *[query.new_empty((), dtype=torch.int32)] * 4,
        repr([is_tensor, constants.key]),
        *inputs,
        scale,
        block_mask[-3:-1],
        *block_mask[2:6],
        *results,
    )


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
        _contents[module] = _callees.content_of(module)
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
    _callees.define(f"flex_attention({_ARGUMENTS})", traced=8)
    _callees.define(f"flex_attention_backward({_ARGUMENTS}, {_RESULTS})", traced=8)
    key = torch._C.DispatchKey.PrivateUse1
    operators.flex_attention.py_impl(key)(_for_graphs(forward, operators.sdpa_dense, 2))
    operators.flex_attention_backward.py_impl(key)(
        _for_graphs(backward, operators.sdpa_dense_backward, 3)
    )
