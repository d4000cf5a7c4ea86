"""The user's functions that an op takes, and that Go has traced once for each signature."""

import contextvars
import hashlib
import io
import itertools
import operator
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from torchtpu import _decompositions
from torchtpu._libraries import lasting_library

_library = lasting_library("torchtpu", "FRAGMENT")
# An op takes no callables, so that of the call under way waits here in case Go asks for a trace.
_tracer: contextvars.ContextVar[Callable[..., list[Tensor]]] = contextvars.ContextVar("tracer")
_serials = itertools.count()
_serial_of = WeakIdKeyDictionary()


@dataclass(frozen=True)
class Function:
    """Such as a score_mod or the body of a loop, with all that it depends on."""

    run: Callable[..., Any]
    digest: str
    """Functions with one digest compute the same from their arguments and constants."""
    constants: list[Tensor]
    outputs: Any
    """It has None where the function's result has."""
    is_pure: bool = True
    """Whether it draws no random numbers, and has no other effect."""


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


class Constants:
    """The tensors that some functions hold, which an op takes as its first operands."""

    def __init__(self, functions: Sequence[Function]) -> None:
        self.tensors = [constant for function in functions for constant in function.constants]
        # A tensor that is used twice gets one stand-in, so the trace depends on which are the same.
        self.places = {id(constant): place for place, constant in enumerate(self.tensors)}
        aliases = [self.places[id(constant)] for constant in self.tensors]
        self.key = aliases, [function.digest for function in functions]

    def swapped_for(self, stand_ins: list[Tensor]) -> TorchFunctionMode:
        return _Swapping({key: stand_ins[place] for key, place in self.places.items()})


_FROM_TRACE = "It was raised while torchtpu traced a function."


def define(schema: str, traced: int) -> Any:
    """Define an op whose first so many arguments are given to its tracer."""

    def trace(*arguments: Any) -> list[Tensor]:
        try:
            return _tracer.get()(*arguments[:traced])
        except Exception as error:
            error.add_note(_FROM_TRACE)
            raise

    op = getattr(torch.ops.torchtpu, _library.define(f"{schema} -> Tensor[]")).default
    _decompositions.OWN[op] = trace
    return op


def is_from_trace(error: Exception) -> bool:
    return _FROM_TRACE in getattr(error, "__notes__", ())


def call(op: Any, tracer: Callable[..., list[Tensor]], *arguments: Any) -> list[Tensor]:
    token = _tracer.set(tracer)
    try:
        outputs: list[Tensor] = op(*arguments)
    finally:
        _tracer.reset(token)
    return outputs
