"""The entry point that `import torch` calls.

It lies outside the package, because importing the package registers the device unconditionally.
"""

import os
import sys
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


def autoload() -> None:
    """Register `tpu`, unless that would take PyTorch's one accelerator slot from a GPU unasked."""
    asked = os.environ.get("TORCH_TPU_BACKEND", "").strip()
    # If the package is what is importing torch, it registers the device once that returns.
    if "torchtpu" not in sys.modules and (asked or find_tpus() or not count_gpus()):
        import torchtpu  # noqa: F401
