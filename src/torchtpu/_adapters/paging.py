"""Gives the attention of Transformers' continuous batching to `paged_attention`.

Transformers keeps one tensor for all layers. A block of it has a page for each layer, of just the
size that ours has, and only attention looks inside a page.
"""

import functools
from collections.abc import Callable
from typing import Any

import transformers
from torch import Tensor

from torchtpu._patching import patch
from torchtpu.tpu import ops

_Function = Callable[..., Any]
_PACKAGE = "transformers.generation.continuous_batching"
_NAME = "torchtpu"
_SLOW = "continuous batching on tpu scores each token against the keys of every request"


def apply() -> None:
    _switch_to_pages.apply()


def is_paged(cache: Any) -> bool:
    return bool(cache.config._attn_implementation == _NAME)


def arguments_of(batch: Any, others: dict[str, Any]) -> dict[str, Tensor]:
    """The table names the first page of each block, and has room for the model's whole context."""
    (allocator,) = batch.cache.cache_allocators.values()
    blocks = [allocator.block_table[each.state.request_id] for each in batch.requests_in_batch]
    context = getattr(batch.config, "max_position_embeddings", 1) // allocator.tokens_per_page
    width = 1 << (max(context, 1, *map(len, blocks)) - 1).bit_length()
    lengths = others["cu_seq_lens_k"]["full_attention"].diff()
    table = lengths.new_zeros(len(lengths), width)
    for row, each in zip(table, blocks, strict=False):
        row[: len(each)] = table.new_tensor(each)
    page = allocator.tokens_per_page, 2 * allocator.num_key_value_heads, allocator.head_dim
    return {
        "pages": batch.cache.cache_tensor.view(batch.cache.dtype).view(-1, *page),
        "first_pages": table * len(allocator.layer_indices),
        "lengths": lengths,
    }


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **named: Any
) -> Any:
    if "pages" not in named:
        return transformers.AttentionInterface()["sdpa"](module, query, key, value, *rest, **named)
    output = ops.paged_attention(
        query[0].transpose(0, 1),
        key[0].transpose(0, 1),
        value[0].transpose(0, 1),
        named["pages"],
        named["block_table"],
        named["lengths"],
        named["cu_seq_lens_q"],
        scale=named.get("scaling"),
        window=named["window"],
        soft_cap=named.get("softcap"),
    )
    return output[None], None


@patch(
    f"{_PACKAGE}.cache:group_layers_by_attn_type",
    f"{_PACKAGE}.cache:PagedAttentionCache.update",
    f"{_PACKAGE}.continuous_api:ContinuousBatchingManager.switch_to_cb_friendly_attn",
    otherwise=_SLOW,
)
def _switch_to_pages(group: _Function, update: _Function, switch: _Function) -> tuple[object, ...]:
    def group_as_one(config: Any) -> Any:
        """A layer with a window keeps all its pages too, so one table serves every layer."""
        if config._attn_implementation != _NAME:
            return group(config)
        return {"full_attention": list(range(config.num_hidden_layers))}

    @functools.wraps(update)
    def hand_over(cache: Any, key: Tensor, value: Tensor, layer_idx: int, kwargs: Any) -> Any:
        if not is_paged(cache):
            return update(cache, key, value, layer_idx, kwargs)
        is_windowed = layer_idx in group(cache.config).get("sliding_attention", ())
        kwargs["block_table"] = kwargs["first_pages"] + layer_idx
        kwargs["window"] = cache.config.sliding_window if is_windowed else None
        return key, value

    @functools.wraps(switch)
    def switch_to_ours(manager: Any, model: Any, *rest: Any, **named: Any) -> None:
        """A model that SDPA does not serve, or that caches latents, keeps Transformers' own way."""
        current, has_latents = (
            model.config._attn_implementation,
            hasattr(model.config, "kv_lora_rank"),
        )
        if model.device.type != "tpu" or current not in ("sdpa", _NAME) or has_latents:
            switch(manager, model, *rest, **named)
        elif current != _NAME:
            # Transformers is still importing these when the patch is made.
            masks = transformers.AttentionMaskInterface()
            masks.register(_NAME, masks["sdpa"])
            transformers.AttentionInterface.register(_NAME, _attend)
            # The manager is not told to switch back when it stops, since its cache may be used
            # again. Outside a batch, this attention is SDPA.
            model.set_attn_implementation(_NAME)

    return group_as_one, hand_over, switch_to_ours
