"""The resident memory of this process, as Linux counts it."""

import ctypes
import gc
import re
from pathlib import Path


def _counter(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def resident_bytes() -> int:
    return _counter("VmRSS")


def peak_bytes() -> int:
    return _counter("VmHWM")


def reset_peak() -> None:
    """Give back the memory that is no longer used, and count the peak from what remains."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
