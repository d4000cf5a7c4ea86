"""Memory statistics, under the names that `torch.cuda` gives them."""

from typing import Any

import humanize
import torch

from torchtpu import _runtime
from torchtpu.tpu.devices import Device, get_device_properties, index_of


def memory_stats(device: Device = None) -> dict[str, Any]:
    return torch.accelerator.memory_stats(index_of(device))


def memory_allocated(device: Device = None) -> int:
    """Return the bytes in tensors, with their padding, once all work so far has run."""
    return torch.accelerator.memory_allocated(index_of(device))


def max_memory_allocated(device: Device = None) -> int:
    """Return the peak of `memory_allocated`. It also counts the temporaries of programs."""
    return torch.accelerator.max_memory_allocated(index_of(device))


def memory_reserved(device: Device = None) -> int:
    """Return the bytes that the plugin holds. One that does not say holds what is allocated."""
    return torch.accelerator.memory_reserved(index_of(device))


def max_memory_reserved(device: Device = None) -> int:
    return torch.accelerator.max_memory_reserved(index_of(device))


def reset_peak_memory_stats(device: Device = None) -> None:
    torch.accelerator.reset_peak_memory_stats(index_of(device))


def memory_summary(device: Device = None, abbreviated: bool = False) -> str:
    """Return a table of the memory statistics, which is short even if it is not `abbreviated`."""
    rows = {
        "Allocated": (memory_allocated(device), max_memory_allocated(device)),
        "Reserved": (memory_reserved(device), max_memory_reserved(device)),
        "Limit": (mem_get_info(device)[1],),
    }
    lines = [f"{f'Memory of tpu:{index_of(device)}':<18}{'Now':>12}{'Peak':>12}"]
    for name, counts in rows.items():
        sizes = (humanize.naturalsize(count, binary=True) for count in counts)
        lines.append(f"{name:<18}" + "".join(f"{size:>12}" for size in sizes))
    return "\n".join(lines)


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """Return the bytes that no tensor holds, and the total."""
    return torch.accelerator.get_memory_info(index_of(device))


def reset_accumulated_memory_stats(device: Device = None) -> None:
    torch.accelerator.reset_accumulated_memory_stats(index_of(device))


def set_per_process_memory_fraction(fraction: float, device: Device = None) -> None:
    """Cap the device's tensors and temporaries at this part of its memory."""
    if not 0 <= fraction <= 1:
        raise ValueError(f"the fraction is {fraction}, but must be from 0 to 1")
    _runtime.command("cap_memory", device=index_of(device), fraction=fraction)


def get_per_process_memory_fraction(device: Device = None) -> float:
    return mem_get_info(device)[1] / get_device_properties(device).total_memory


def ipc_collect() -> None:
    """Do nothing: no other process shares a tensor's memory."""


# These are older names.
memory_cached, max_memory_cached = memory_reserved, max_memory_reserved
reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats
