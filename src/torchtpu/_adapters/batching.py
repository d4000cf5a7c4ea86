"""Gives Transformers' continuous batching a few fixed sizes, and a cache that is updated in place.

Transformers builds each batch's mask and indices with small writes, whose sizes follow every
request's length. On the device those would be new programs at every step. So here a batch is built
on the host, padded to a bucket, and uploaded.
"""

import copy
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from torchtpu._adapters import paging
from torchtpu._blocks import choosing
from torchtpu._patching import patch
from torchtpu.tpu import memory
from torchtpu.tpu.shapes import Padding

_Function = Callable[..., Any]
_PACKAGE = "transformers.generation.continuous_batching"
_SLOW = "continuous batching on tpu compiles at almost every step"

# Each of these replaces a default that is meant for a GPU, and never the user's own value.
_DEFAULTS = {
    # Every bucket up to this one is compiled in the warm-up. Longer prompts take several steps.
    "max_batch_tokens": 512,
    "kv_padding_interval_size": 1024,
    # Nothing measures the temporaries of a step, so they get a wide margin.
    "max_memory_percent": 0.6,
}
_LEAST_TOKENS = 8


def adapt_batching(_api: ModuleType) -> None:
    for each in (_configure, _size_by_the_device, _build_on_the_host, _pad, _index_the_whole_cache):
        each.apply()
    paging.apply()


def _is_ours(device: torch.device | None) -> bool:
    return device is not None and device.type == "tpu"


@patch(f"{_PACKAGE}.continuous_api:resolve_continuous_batching_config", otherwise=_SLOW)
def _configure(resolve: _Function) -> _Function:
    @functools.wraps(resolve)
    def resolve_for_us(*, cb_config: Any, device: torch.device, **rest: Any) -> Any:
        if _is_ours(device):
            cb_config = copy.copy(cb_config)
            for name, default in _DEFAULTS.items():
                setattr(cb_config, name, getattr(cb_config, name) or default)
            # That mode would copy the whole mask, with a column for each token of the cache.
            cb_config.use_async_batching = False
        return resolve(cb_config=cb_config, device=device, **rest)

    return resolve_for_us


@patch(
    f"{_PACKAGE}.continuous_api:get_device_and_memory_breakdown",
    f"{_PACKAGE}.continuous_api:pop_peak_memory",
    otherwise="continuous batching on tpu sizes its cache by the host's memory",
)
def _measure(
    _breakdown: _Function, _pop_peak: _Function, device: torch.device
) -> tuple[_Function, _Function]:
    """Told of no peak, Transformers skips its trial batches, each of which would be compiled."""
    free, total = memory.mem_get_info(device)
    return lambda: (device, total, 0, total - free), lambda _device: None


@patch(
    f"{_PACKAGE}.continuous_api:ContinuousBatchingManager._run_probe_and_infer_num_sectors",
    otherwise=_measure.otherwise,
)
def _size_by_the_device(infer: _Function) -> _Function:
    @functools.wraps(infer)
    def infer_for_us(manager: Any, *rest: Any) -> Any:
        if not _is_ours(manager.model.device):
            return infer(manager, *rest)
        with _measure.applied(manager.model.device):
            return infer(manager, *rest)

    return infer_for_us


@patch(
    f"{_PACKAGE}.input_outputs:ContinuousBatchingIOs.__init__",
    f"{_PACKAGE}.input_outputs:ContinuousBatchingIOs.get_model_kwargs",
    otherwise=_SLOW,
)
def _build_on_the_host(initialise: _Function, get_arguments: _Function) -> tuple[object, ...]:
    @functools.wraps(initialise)
    def initialise_on_the_host(batch: Any, *, device: torch.device, **rest: Any) -> None:
        initialise(batch, device=torch.device("cpu") if _is_ours(device) else device, **rest)

    @functools.wraps(get_arguments)
    def upload_arguments(batch: Any, *rest: Any, **named: Any) -> Any:
        arguments, device = get_arguments(batch, *rest, **named), batch.cache.device
        if not _is_ours(device):
            return arguments
        if paging.is_paged(batch.cache):
            arguments |= paging.arguments_of(batch, arguments)
        return tree_map_only(Tensor, lambda tensor: tensor.to(device), arguments)

    return initialise_on_the_host, upload_arguments


def _bucket(size: int, least: int, most: int) -> int:
    """Return `least`, doubled until it holds `size`, but no more than `most`."""
    return min(least << (max(size - 1, 0) // least).bit_length(), most)


@patch(
    f"{_PACKAGE}.model_runner:ModelRunner.__init__",
    f"{_PACKAGE}.model_runner:ModelRunner.maybe_pad_inputs",
    f"{_PACKAGE}.model_runner:ModelRunner.compute_batch",
    f"{_PACKAGE}.model_runner:ModelRunner.warmup",
    otherwise=_SLOW,
)
def _pad(
    initialise: _Function, choose_sizes: _Function, compute: _Function, warm_up: _Function
) -> tuple[object, ...]:
    @functools.wraps(initialise)
    def initialise_padded(runner: Any, *rest: Any, **named: Any) -> None:
        initialise(runner, *rest, **named)
        runner.pad_inputs |= _is_ours(runner.cache.device)

    @functools.wraps(choose_sizes)
    def choose_buckets(
        runner: Any, num_q_tokens: int, max_kv_read: int, *rest: Any, **named: Any
    ) -> Any:
        cache = runner.cache
        if not _is_ours(cache.device):
            return choose_sizes(runner, num_q_tokens, max_kv_read, *rest, **named)
        read = _bucket(
            max_kv_read, runner.cb_config.kv_padding_interval_size, cache.max_tokens_read
        )
        tokens = _bucket(num_q_tokens, _LEAST_TOKENS, cache.max_batch_tokens)
        return tokens, 0 if paging.is_paged(cache) else read

    @functools.wraps(compute)
    def compute_exactly(runner: Any, *rest: Any) -> Any:
        if not _is_ours(runner.cache.device):
            return compute(runner, *rest)
        # The sizes are buckets already. A step ends with a read, so no work outlasts this block.
        # It runs on the server's own thread, and the script's threads keep their padding.
        with choosing({"padding": Padding.OFF.value}, private=True):
            return compute(runner, *rest)

    @functools.wraps(warm_up)
    def warm_each_bucket_up(runner: Any, model: torch.nn.Module) -> Any:
        cache = runner.cache
        if not _is_ours(cache.device):
            return warm_up(runner, model)
        sizes = range(1, min(cache.max_batch_tokens, cache.max_single_request_tokens) + 1)
        longest = {_bucket(size, _LEAST_TOKENS, cache.max_batch_tokens): size for size in sizes}
        with torch.no_grad():
            for size in longest.values():
                runner.run_one_warmup(model=model, num_q_tokens=size, max_kv_read=0)
        return cache.reset()

    return initialise_padded, choose_buckets, compute_exactly, warm_each_bucket_up


class _Rows:
    """Stands for a view of the cache, whose rows are only ever selected or copied to.

    A write through a view would copy the view, and each layer's has another length. This indexes
    the whole cache instead, in the model's dtype, so that layers share programs and write in place.
    """

    def __init__(self, view: Tensor, dtype: torch.dtype) -> None:
        self.device, self.dtype, self.row_shape = view.device, view.dtype, view.shape[1:]
        view = view.view(dtype)
        width = view.stride(0)
        rows = view.untyped_storage().nbytes() // dtype.itemsize // width
        self.whole = view.as_strided((rows, width), (width, 1), 0)
        self.first, column = divmod(int(view.storage_offset()), width)
        self.columns = slice(column, column + view[0].numel())

    def index_select(self, dim: int, index: Tensor) -> Tensor:
        rows = self.whole.index_select(dim, index + self.first)[:, self.columns]
        return rows.contiguous().view(self.dtype).view(-1, *self.row_shape)

    def index_copy_(self, dim: int, index: Tensor, source: Tensor) -> None:
        index, rows = index + self.first, source.flatten(1).contiguous().view(self.whole.dtype)
        if rows.shape[1] < self.whole.shape[1]:
            part, rows = rows, self.whole.index_select(dim, index)
            rows[:, self.columns] = part
        self.whole.index_copy_(dim, index, rows)

    @classmethod
    def __torch_function__(cls, function: _Function, _types: Any, arguments: Any) -> Any:
        if function is not torch.index_select:
            return NotImplemented
        return cls.index_select(*arguments)


@patch(
    f"{_PACKAGE}.cache:PagedAttentionCache.__init__",
    otherwise="continuous batching on tpu copies its whole cache in every layer",
    uses=(
        f"{_PACKAGE}.cache:PagedAttentionCache.cache_allocators",
        f"{_PACKAGE}.cache:FullAttentionCacheAllocator._copy_view",
        f"{_PACKAGE}.cache:FullAttentionCacheAllocator._kv_token_views",
    ),
)
def _index_the_whole_cache(initialise: _Function) -> _Function:
    @functools.wraps(initialise)
    def initialise_with_rows(cache: Any, *rest: Any, **named: Any) -> None:
        initialise(cache, *rest, **named)
        if not _is_ours(cache.device):
            return
        for allocator in cache.cache_allocators.values():
            as_rows = functools.partial(_Rows, dtype=allocator.cache_dtype)
            allocator._copy_view = as_rows(allocator._copy_view)
            for name in {"_kv_token_views", "_latent_token_views"} & vars(allocator).keys():
                setattr(allocator, name, tree_map_only(Tensor, as_rows, getattr(allocator, name)))
                # The cache was made as bytes. To change its dtype later would take a second copy.
                next(iter(getattr(allocator, name).values()))[0].whole.zero_()

    return initialise_with_rows
