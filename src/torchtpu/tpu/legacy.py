"""The legacy tensor types, such as `torch.tpu.FloatTensor`."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from torchtpu.tpu.devices import Device, index_of


class TensorType(type):
    """A type stands for a dtype on this device. Its instances are plain tensors."""

    dtype: torch.dtype
    on_host: Any

    def __instancecheck__(cls, instance: object) -> bool:
        is_ours = isinstance(instance, torch.Tensor) and instance.device.type == "tpu"
        return is_ours and getattr(instance, "dtype", None) == cls.dtype

    def __call__(cls, *arguments: Any, device: Device = None) -> Any:
        """Take sizes, data or a tensor, as the types of the CPU do."""
        place = torch.device("tpu", index_of(device))
        match arguments:
            case [torch.Tensor() as tensor]:
                return tensor.to(place, cls.dtype)
            case [torch.Size() as sizes]:
                return torch.empty(sizes, dtype=cls.dtype, device=place)
            case [int(), *_]:
                return torch.empty(arguments, dtype=cls.dtype, device=place)
        data = tree_map_only(torch.Tensor, torch.Tensor.tolist, arguments)
        return cls.on_host(*data).to(place)


def _like(on_host: Any) -> TensorType:
    members = {"dtype": on_host.dtype, "on_host": on_host, "__module__": "torch.tpu"}
    # `Tensor.type` knows a type by its full name.
    made = TensorType(f"torch.tpu.{on_host.__name__}", (), members)
    made.__qualname__ = on_host.__name__
    return made


BFloat16Tensor = _like(torch.BFloat16Tensor)
BoolTensor = _like(torch.BoolTensor)
ByteTensor = _like(torch.ByteTensor)
CharTensor = _like(torch.CharTensor)
DoubleTensor = _like(torch.DoubleTensor)
FloatTensor = _like(torch.FloatTensor)
HalfTensor = _like(torch.HalfTensor)
IntTensor = _like(torch.IntTensor)
LongTensor = _like(torch.LongTensor)
ShortTensor = _like(torch.ShortTensor)
