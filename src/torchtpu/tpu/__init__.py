"""`torch.tpu`: the counterpart of `torch.cuda`."""

from torchtpu._runtime import is_forked
from torchtpu._shim import shim
from torchtpu.tpu.devices import (
    DeviceProperties,
    current_device,
    device,
    device_count,
    device_of,
    empty_cache,
    get_amp_supported_dtype,
    get_device_name,
    get_device_properties,
    init,
    is_available,
    is_bf16_supported,
    is_initialized,
    set_device,
    synchronize,
)
from torchtpu.tpu.memory import (
    max_memory_allocated,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_reserved,
    memory_stats,
    reset_peak_memory_stats,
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
from torchtpu.tpu.shapes import Padding, padding

__all__ = [
    "DeviceProperties",
    "Estimate",
    "Padding",
    "Precision",
    "Program",
    "ProgramCost",
    "Report",
    "ReportEntry",
    "capture_programs",
    "current_device",
    "device",
    "device_count",
    "device_of",
    "dry_run",
    "empty_cache",
    "estimate",
    "explain",
    "get_amp_supported_dtype",
    "get_device_name",
    "get_device_properties",
    "get_rng_state",
    "get_rng_state_all",
    "init",
    "initial_seed",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "padding",
    "precision",
    "reset_peak_memory_stats",
    "reset_stats",
    "seed",
    "seed_all",
    "set_device",
    "set_rng_state",
    "set_rng_state_all",
    "stats",
    "synchronize",
]

# PyTorch looks these up by name. It calls the first even to step an optimizer on the CPU, so that
# only checks for the shim, which starts the runtime when it first needs it.
_lazy_init = shim
_is_in_bad_fork = is_forked


def __getattr__(name: str) -> object:
    # Activation checkpointing saves the generators only of a device that has this set.
    if name == "_initialized":
        return is_initialized()
    # As in torch.cuda, this is empty until the runtime has started.
    if name == "default_generators":
        return tuple(map(default_generator, range(device_count() if is_initialized() else 0)))
    raise AttributeError(f"module 'torch.tpu' has no attribute {name!r}")
