"""Hands `cond`, `while_loop` and `scan` to Go's rules, which keep them on the device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchtpu import _callees, _decompositions
from torchtpu._callees import Function

_FIRST = "Tensor[] constants, int[] numbers, str functions, Tensor[] inputs"
_while_loop = _callees.define(f"while_loop({_FIRST}, Tensor condition)", traced=4)
_scan = _callees.define(f"scan({_FIRST}, Tensor[] sequences)", traced=4)
_branch = _callees.define(f"branch({_FIRST}, Tensor condition, Tensor[] otherwise)", traced=4)
_theirs = torch.ops.higher_order


class _StaysOnHostError(Exception):
    pass


def _call(
    op: Any,
    functions: list[Function],
    run: Callable[[list[Tensor], list[Any]], Sequence[Tensor]],
    inputs: Sequence[Any],
    captured: Sequence[Any],
    *rest: Any,
) -> list[Tensor]:
    """`run` takes stand-ins for the inputs, and for the tensors among the captured values."""
    constants = _callees.Constants(functions)
    is_tensor = [isinstance(value, Tensor) for value in captured]
    tensors = [value for value in captured if isinstance(value, Tensor)]
    numbers = [value for value in captured if not isinstance(value, Tensor)]
    if (
        not all(function.is_pure for function in functions)
        or not all(isinstance(value, Tensor) and value.is_tpu for value in (*inputs, *tensors))  # type: ignore[attr-defined]
        or not all(isinstance(number, int) for number in numbers)
    ):
        raise _StaysOnHostError

    def trace(fixed: list[Tensor], numbers: list[int], _: str, inputs: list[Tensor]) -> Any:
        sources = iter(numbers), iter(fixed[len(constants.tensors) :])
        with constants.swapped_for(fixed):
            return list(run(inputs, [next(sources[kind]) for kind in is_tensor]))

    key = repr([is_tensor, constants.key])
    try:
        return _callees.call(op, trace, [*constants.tensors, *tensors], numbers, key, inputs, *rest)
    except Exception as error:
        # A function may read values, or fall back. PyTorch's own loop can run that.
        if _decompositions.is_refusal(error) and _callees.is_from_trace(error):
            raise _StaysOnHostError from error
        raise


def _is_on_device(condition: object) -> bool:
    return isinstance(condition, Tensor) and condition.device.type == "tpu"


def _tensors_of(function: Function, results: Sequence[Any]) -> list[Tensor]:
    """A derivative has None for each input that needs no gradient."""
    tensors = [r for r, o in zip(results, function.outputs, strict=True) if o is not None]
    if not all(map(_is_on_device, tensors)):
        raise TypeError("a result is no tensor on the device")
    return tensors


def _with_nones(function: Function, tensors: list[Tensor]) -> tuple[Tensor | None, ...]:
    left = iter(tensors)
    return tuple(None if output is None else next(left) for output in function.outputs)


def cond(condition: Any, if_true: Function, if_false: Function, operands: Any) -> Any:
    def branch(function: Function, is_taken: Tensor, otherwise: list[Tensor]) -> list[Tensor]:
        def run(inputs: list[Tensor], numbers: list[Any]) -> list[Tensor]:
            sources = iter(numbers), iter(inputs)
            results = function.run(*(next(sources[isinstance(x, Tensor)]) for x in operands))
            found = _tensors_of(function, results)
            if otherwise and [t.shape for t in found] != [t.shape for t in otherwise]:
                raise TypeError("the branches' results differ in size")
            return found

        tensors = [x for x in operands if isinstance(x, Tensor)]
        numbers = [x for x in operands if not isinstance(x, Tensor)]
        return _call(_branch, [function], run, tensors, numbers, is_taken, otherwise)

    try:
        if _is_on_device(condition):
            holds = condition.reshape(()).bool()
            return _with_nones(if_true, branch(if_false, ~holds, branch(if_true, holds, [])))
    except _StaysOnHostError:
        pass
    return _theirs.cond(condition, if_true.run, if_false.run, operands)


def while_loop(test: Function, body: Function, carried: Any, captured: Any, **options: Any) -> Any:
    def run(inputs: list[Tensor], others: list[Any]) -> list[Tensor]:
        results = _tensors_of(body, body.run(*inputs, *others))
        return [*results, test.run(*results, *others)]

    try:
        if not any(options.values()) and _is_on_device(first := test.run(*carried, *captured)):
            return tuple(_call(_while_loop, [test, body], run, carried, captured, first))
    except _StaysOnHostError:
        pass
    return _theirs.while_loop(test.run, body.run, carried, captured, **options)


def scan(combine: Function, first: Any, sequences: Any, captured: Any, **options: Any) -> Any:
    def run(inputs: list[Tensor], others: list[Any]) -> list[Tensor]:
        return _tensors_of(combine, combine.run(*inputs, *others))

    try:
        if not any(options.values()) and sequences and len(sequences[0]):
            inputs = [*first, *(sequence[0] for sequence in sequences)]
            return _with_nones(combine, _call(_scan, [combine], run, inputs, captured, sequences))
    except _StaysOnHostError:
        pass
    return _theirs.scan(combine.run, first, sequences, captured, **options)


STAND_INS: dict[str, Callable[..., Any]] = {
    "higher_order.cond": cond,
    "higher_order.while_loop": while_loop,
    "higher_order.scan": scan,
}
