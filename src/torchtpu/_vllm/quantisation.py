"""`--quantization int8`, which keeps linear layers in bytes. Importing this registers it."""

from typing import Any, Self

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig


class Int8Linear(UnquantizedLinearMethod):
    def create_weights(self, *arguments: Any, **named: Any) -> None:
        """The checkpoint is loaded on the host, since only the bytes need to fit the device."""
        with torch.device("cpu"):
            super().create_weights(*arguments, **named)

    def process_weights_after_loading(self, layer: Any) -> None:
        weight = layer.weight.data.cpu()
        scales = (weight.abs().amax(1).float() / 127).clamp(min=1e-7).to(weight.dtype)
        rounded = (weight.float() / scales[:, None]).round().clamp(-127, 127).to(torch.int8)
        del layer.weight
        layer.register_buffer("bytes", rounded.to("tpu"))
        layer.register_buffer("scales", scales.to("tpu"))

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = torch._weight_int8pack_mm(x.flatten(0, -2).contiguous(), layer.bytes, layer.scales)
        output = rows.view(*x.shape[:-1], -1)
        return output if bias is None else output + bias


@register_quantization_config("int8")
class Int8Config(QuantizationConfig):
    def get_name(self) -> str:
        return "int8"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls()

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Int8Linear | None:
        return Int8Linear() if isinstance(layer, LinearBase) else None
