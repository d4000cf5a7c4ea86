"""This process's place in the job."""

import os

from torchtpu import _runtime, tpu


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def global_ordinal() -> int:
    return int(os.environ.get("RANK", 0))


def local_ordinal() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def local_process_count() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def host_index() -> int:
    return global_ordinal() // local_process_count()


def device_type() -> str:
    """Return "TPU", "CUDA" or "CPU"."""
    return _runtime.choose_backend()["name"].upper()


def initialize_cache(path: str, readonly: bool = False) -> None:
    """Programs are always kept on disk, and this chooses where."""
    if tpu.is_initialized():
        raise RuntimeError("initialize_cache must be called before the device is used")
    os.environ["TORCH_TPU_CACHE_DIR"] = os.fspath(path)


def use_spmd(auto: bool = False) -> None:
    """With no tensor marked, each device would do the same work, which one device does here."""


def is_spmd() -> bool:
    return False


# A process has one device.
process_index = global_ordinal
process_count = global_device_count = global_runtime_device_count = world_size
local_device_count = local_process_count
addressable_device_count = addressable_runtime_device_count = tpu.device_count
