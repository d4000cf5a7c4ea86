"""vLLM's attention layers, on our paged attention."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionType

from torchtpu.tpu import ops

_FLOAT8 = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


@dataclass(frozen=True)
class Sequences:
    """The arguments of `paged_attention` that all layers share."""

    table: Tensor
    lengths: Tensor
    offsets: Tensor


def empty_pages(layer: Any, count: int, slots: int) -> Tensor:
    dtype = _FLOAT8.get(layer.kv_cache_dtype, layer.kv_cache_torch_dtype)
    return ops.empty_pages(count, slots, layer.num_kv_heads, layer.head_size, dtype)


class Attention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        **extras: Any,
    ) -> None:
        extras |= {"ALiBi": alibi_slopes, "shared keys": kv_sharing_target_layer_name}
        extras[attn_type] = None if attn_type == AttentionType.DECODER else attn_type
        if unserved := [name for name, value in extras.items() if value is not None]:
            raise ValueError(f"vLLM on tpu does not serve attention with {' or '.join(unserved)}")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.window, self.soft_cap = scale, sliding_window, logits_soft_cap
        self.kv_cache_dtype = kv_cache_dtype

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Sequences,
        output: Tensor,
        **_fused_quantisation: object,
    ) -> Tensor:
        attended = ops.paged_attention(
            query,
            key,
            value,
            kv_cache,
            attn_metadata.table,
            attn_metadata.lengths,
            attn_metadata.offsets,
            scale=self.scale,
            window=self.window,
            soft_cap=self.soft_cap,
            key_scale=layer._k_scale_float,
            value_scale=layer._v_scale_float,
        )
        return output.copy_(attended)


class Backend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[Attention]:
        return Attention

    @staticmethod
    def get_builder_cls() -> None:
        """The runner makes the metadata itself."""
