"""`torch.tpu`: the counterpart of `torch.cuda`."""

import importlib
import sys
import types

from torch import OutOfMemoryError

from torchtpu._as_cuda import as_cuda
from torchtpu._ranks import launch
from torchtpu._runtime import is_forked
from torchtpu._shim import shim
from torchtpu.tpu import amp, compiler, distributed, nvtx, ops, pallas, profiler
from torchtpu.tpu.devices import (
    DeviceProperties,
    current_device,
    device,
    device_count,
    device_of,
    empty_cache,
    get_amp_supported_dtype,
    get_device_capability,
    get_device_name,
    get_device_properties,
    get_sync_debug_mode,
    init,
    is_available,
    is_bf16_supported,
    is_initialized,
    is_tf32_supported,
    set_device,
    set_sync_debug_mode,
    synchronize,
)
from torchtpu.tpu.eager import EagerMode, assign_eager_mode, get_eager_mode, set_eager_mode
from torchtpu.tpu.graphed import make_graphed_callables
from torchtpu.tpu.graphs import TPUGraph, graph, graph_pool_handle, is_current_stream_capturing
from torchtpu.tpu.legacy import (
    BFloat16Tensor,
    BoolTensor,
    ByteTensor,
    CharTensor,
    DoubleTensor,
    FloatTensor,
    HalfTensor,
    IntTensor,
    LongTensor,
    ShortTensor,
)
from torchtpu.tpu.memory import (
    get_per_process_memory_fraction,
    ipc_collect,
    max_memory_allocated,
    max_memory_cached,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_cached,
    memory_reserved,
    memory_stats,
    memory_summary,
    reset_accumulated_memory_stats,
    reset_max_memory_allocated,
    reset_max_memory_cached,
    reset_peak_memory_stats,
    set_per_process_memory_fraction,
)
from torchtpu.tpu.numerics import Precision, precision
from torchtpu.tpu.programs import (
    Estimate,
    Program,
    ProgramCost,
    capture_programs,
    dry_run,
    estimate,
    reset_stats,
    stats,
)
from torchtpu.tpu.random import (
    default_generator,
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from torchtpu.tpu.reports import Report, ReportEntry, explain
from torchtpu.tpu.shapes import Padding, history, padding, reset_history
from torchtpu.tpu.streams import (
    Event,
    Stream,
    StreamContext,
    current_stream,
    default_stream,
    set_stream,
    stream,
)

__all__ = [
    "BFloat16Tensor",
    "BoolTensor",
    "ByteTensor",
    "CharTensor",
    "DeviceProperties",
    "DoubleTensor",
    "EagerMode",
    "Estimate",
    "Event",
    "FloatTensor",
    "HalfTensor",
    "IntTensor",
    "LongTensor",
    "OutOfMemoryError",
    "Padding",
    "Precision",
    "Program",
    "ProgramCost",
    "Report",
    "ReportEntry",
    "ShortTensor",
    "Stream",
    "StreamContext",
    "TPUGraph",
    "amp",
    "as_cuda",
    "capture_programs",
    "compiler",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_count",
    "device_of",
    "distributed",
    "dry_run",
    "empty_cache",
    "estimate",
    "explain",
    "get_amp_supported_dtype",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "get_per_process_memory_fraction",
    "get_rng_state",
    "get_rng_state_all",
    "get_sync_debug_mode",
    "graph",
    "graph_pool_handle",
    "history",
    "init",
    "initial_seed",
    "ipc_collect",
    "is_available",
    "is_bf16_supported",
    "is_current_stream_capturing",
    "is_initialized",
    "is_tf32_supported",
    "launch",
    "make_graphed_callables",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_cached",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_cached",
    "memory_reserved",
    "memory_stats",
    "memory_summary",
    "nvtx",
    "ops",
    "padding",
    "pallas",
    "precision",
    "profiler",
    "reset_accumulated_memory_stats",
    "reset_history",
    "reset_max_memory_allocated",
    "reset_max_memory_cached",
    "reset_peak_memory_stats",
    "reset_stats",
    "seed",
    "seed_all",
    "set_device",
    "set_eager_mode",
    "set_per_process_memory_fraction",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "set_sync_debug_mode",
    "stats",
    "stream",
    "synchronize",
]

# PyTorch looks these up by name. It calls the first even to step an optimizer on the CPU, so that
# only checks for the shim, which starts the runtime when it first needs it.
_lazy_init = shim
_is_in_bad_fork = is_forked


class _Module(types.ModuleType):
    """A module's attributes can be computed and assigned only through its class."""

    def __reduce__(self) -> tuple[object, ...]:
        """cloudpickle takes along the modules that a function names, but knows only plain ones."""
        return importlib.import_module, (self.__name__,)

    @property
    def _initialized(self) -> bool:
        """Activation checkpointing saves the generators only of a device that has this set."""
        return is_initialized()

    @property
    def default_generators(self) -> tuple[object, ...]:
        """As in torch.cuda, this is empty until the runtime has started."""
        return tuple(map(default_generator, range(device_count() if is_initialized() else 0)))

    @property
    def eager_mode(self) -> EagerMode:
        return get_eager_mode()

    @eager_mode.setter
    def eager_mode(self, mode: EagerMode) -> None:
        assign_eager_mode(mode)


sys.modules[__name__].__class__ = _Module
