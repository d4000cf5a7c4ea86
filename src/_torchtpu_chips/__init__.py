"""Finds the machine's TPUs and GPUs.

It lies outside the package, because the autoload needs it to decide whether to import the package.
"""

import functools
import os
from collections.abc import Callable
from pathlib import Path

_GOOGLE = "0x1ae0"
# The PCI device ids of TPU v2 to 8. Google's virtual network cards share the vendor id.
_TPU_IDS = {
    *("0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076", "0x007c", "0x0083")
}
_BUS = Path("/sys/bus/pci/devices")


def tpus_on_bus(bus: Path = _BUS) -> dict[Path, str]:
    """Return the PCI id of each TPU device of the host. A chip with two devices shows twice."""
    ids = {
        vendor.parent: vendor.with_name("device").read_text().strip()
        for vendor in sorted(bus.glob("*/vendor"))
        if vendor.read_text().strip() == _GOOGLE
    }
    return {place: found for place, found in ids.items() if found in _TPU_IDS}


def _may_open(file: Path) -> bool:
    """This opens nothing, since only one process at a time may have a chip's file open."""
    return file.is_char_device() and os.access(file, os.R_OK | os.W_OK)


def find_tpus(bus: Path = _BUS, files: Path = Path("/dev")) -> list[str]:
    """Return the PCI id of each device that this process may use. A container sees others too."""
    found = tpus_on_bus(bus)
    # Up to v4, a chip has a file of this name, and no VFIO group.
    if older := sum(map(_may_open, files.glob("accel[0-9]*"))):
        return list(found.values())[:older]
    return [
        kind
        for place, kind in found.items()
        if _may_open(files / "vfio" / (place / "iommu_group").resolve().name)
    ]


@functools.cache
def _gpu_counter() -> Callable[[], int]:
    """This is kept, since `torch.tpu.as_cuda` gives the name to a count of our own devices."""
    import torch

    # Unlike is_available(), this leaves CUDA usable in a forked child.
    return torch.cuda.device_count


def count_gpus() -> int:
    return _gpu_counter()()
