"""Makes up calls of an op from its schema, for the ops that no database has samples of."""

import random
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload

# Every dimension has this size, so that most tensors of one call fit each other.
SIZE = 2
DTYPES = [torch.float32, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool, torch.half]
LAYOUTS = ["dense", "coordinates", "compressed", "nested"]
INTEGRAL = re.compile(r"ind(ex|ices)|offset|length|size|stride|target|point|repeats|pivots")
VECTOR = re.compile(r"bias|^b_|offset|length|size|scale|point|running|mean")
NUMBERS: dict[str, list[Any]] = {
    "int": [0, 1, 1, SIZE],
    "float": [0.5, 1.0],
    "number": [1, 0.5],
    "complex": [1.0],
    "bool": [False, True],
    "str": ["", "none", "sum", "mean"],
}
ENUMS: dict[str, list[Any]] = {
    "ScalarType": [torch.float32, torch.int64, torch.quint8],
    "Layout": [torch.strided, torch.sparse_coo, torch.sparse_csr],
    "MemoryFormat": [torch.contiguous_format],
    "Device": [torch.device("cpu")],
}


class UnknownTypeError(Exception):
    """The op needs an argument, such as a stream or a packed weight, that cannot be made up."""


@dataclass(frozen=True)
class Operand:
    """A tensor that can be made on either device."""

    rank: int
    dtype: torch.dtype
    layout: str
    value: int

    def on(self, device: str) -> torch.Tensor:
        dense = torch.full([SIZE] * self.rank, self.value, dtype=self.dtype)
        if self.layout == "nested":
            return torch.nested.nested_tensor(list(dense), device=device)
        if self.layout == "dense":
            return dense.to(device)
        return (dense.to_sparse() if self.layout == "coordinates" else dense.to_sparse_csr()).to(
            device
        )


class Drawer:
    """Draws one call. Most of its tensors share a rank and a dtype, as most ops want."""

    def __init__(self, seed: str, layout: str) -> None:
        self.random, self.layout = random.Random(seed), layout
        self.rank = self.random.choice([1, 2, 2, 2, 3, 4, 5])
        self.dtype = self.usually(torch.float32, DTYPES)
        self.length = self.random.choice([1, 2, 2, 3, 4])
        self.tensors = 0

    def usually(self, usual: Any, others: list[Any]) -> Any:
        return usual if self.random.random() < 0.8 else self.random.choice(others)

    def operand(self, name: str) -> Operand:
        rank = self.usually(1 if VECTOR.search(name) else self.rank, [0, 1, 2, 3])
        dtype = torch.int64 if INTEGRAL.search(name) else torch.bool if "mask" in name else None
        layout = self.random.choice([self.layout, "dense"]) if self.tensors else self.layout
        self.tensors += 1
        if layout != "dense":
            return Operand(max(rank, 2), self.dtype, layout, 1)
        return Operand(
            rank, self.usually(dtype or self.dtype, DTYPES), layout, self.usually(1, [0])
        )

    def value(self, name: str, kind: Any) -> Any:
        if isinstance(kind, torch.OptionalType):
            try:
                return self.random.choice([None, self.value(name, kind.getElementType())])
            except UnknownTypeError:
                return None
        if isinstance(kind, torch.ListType):
            length = self.usually(self.length, [0, 1, 2, self.rank])
            return [self.value(name, kind.getElementType())] * length
        if isinstance(kind, torch.TensorType):
            return self.operand(name)
        if choices := (NUMBERS | ENUMS).get(str(kind).replace("SymInt", "int")):
            return self.random.choice(choices)
        raise UnknownTypeError(str(kind))


def draw_call(op: OpOverload, number: int, layout: str) -> dict[str, Any]:
    """Return arguments by name, with an Operand for each tensor. A number fixes the call."""
    drawer = Drawer(f"{op} {number}", layout)
    return {
        argument.name: drawer.value(argument.name, argument.real_type)
        for argument in op._schema.arguments
        if not argument.has_default_value() or argument.name == "device" or drawer.usually(0, [1])
    }
