"""Finds the machine's TPUs and GPUs.

It lies outside the package, because the autoload needs it to decide whether to import the package.
"""

from pathlib import Path

_GOOGLE = "0x1ae0"
# The PCI device ids of TPU v2 to 7x. Google's virtual network cards share the vendor id.
_TPU_IDS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}


def find_tpus(pci_devices: Path = Path("/sys/bus/pci/devices")) -> list[str]:
    """Return the PCI device id of each chip."""
    ids = (
        vendor.with_name("device").read_text().strip()
        for vendor in pci_devices.glob("*/vendor")
        if vendor.read_text().strip() == _GOOGLE
    )
    return [found for found in ids if found in _TPU_IDS]


def count_gpus() -> int:
    import torch

    # Unlike is_available(), this leaves CUDA usable in a forked child.
    return torch.cuda.device_count()
