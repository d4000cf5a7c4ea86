"""Finding, choosing and waiting for devices."""

from dataclasses import dataclass

import torch

from torchtpu import _aliases, _runtime, _shim
from torchtpu._host import expected_devices
from torchtpu._shim_build import ShimError

Device = torch.device | str | int | None
_SYNC_MODES: tuple[int | str, ...] = ("default", "warn", "error")


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    total_memory: int
    platform: str
    """What `tpu` stands for in this process: "tpu", "cuda" or "cpu"."""
    major: int = 8
    """Scripts ask this to learn whether bfloat16 is fast, which on CUDA it is from 8.0 on."""
    minor: int = 0
    multi_processor_count: int = 1
    """XLA spreads a program over the whole device, so to a script that is one processor."""
    is_integrated: bool = False
    is_multi_gpu_board: bool = False


def is_available() -> bool:
    """Return whether `tpu` can be used, on a TPU or not. This does not start the runtime."""
    return not isinstance(_shim.load(), ShimError)


def is_initialized() -> bool:
    return _runtime.is_started()


def init() -> None:
    """Start the runtime, as the first use of the device would."""
    _runtime.start()


def device_count() -> int:
    """This does not start the runtime."""
    if is_initialized():
        return len(_runtime.describe()["devices"])
    return expected_devices() if is_available() else 0


def current_device() -> int:
    return int(_shim.shim().torchtpu_current_device())


def index_of(device: Device) -> int:
    """Resolve any way of naming one of our devices."""
    if isinstance(device, str | torch.device):
        named = torch.device(_aliases.renamed(device))
        if named.type != "tpu":
            raise ValueError(f"Expected a tpu device, but got: {named}")
        device = named.index
    if device is None:
        return current_device()
    if device > 0 and device_count() == 1 and _shim.shim().torchtpu_is_own_rank(device):
        return 0
    if device != 0 and not 0 < device < device_count():
        raise RuntimeError(f"there is no device tpu:{device}: the backend has {device_count()}")
    return device


def _is_no_device(device: Device) -> bool:
    return isinstance(device, int) and device < 0


def set_device(device: Device) -> None:
    """Set this thread's current device. A negative index does nothing."""
    if not _is_no_device(device):
        _shim.shim().torchtpu_set_device(index_of(device))


class device:
    """Make a device current within a block. None or a negative index does nothing."""

    def __init__(self, device: Device) -> None:
        self.idx = -1 if device is None or _is_no_device(device) else index_of(device)

    def __enter__(self) -> None:
        self.prev_idx = current_device()
        set_device(self.idx)

    def __exit__(self, *exception: object) -> None:
        set_device(self.prev_idx)


class device_of(device):
    """Make a tensor's or a storage's device current within a block, if it is a `tpu`."""

    def __init__(self, obj: torch.Tensor | torch.UntypedStorage) -> None:
        super().__init__(obj.device if obj.device.type == "tpu" else None)


def synchronize(device: Device = None) -> None:
    """Run all pending work on a device, wait for it, and raise its first error."""
    torch._C._accelerator_synchronizeDevice(index_of(device))


def empty_cache() -> None:
    """Do nothing: memory goes back to the plugin as soon as a tensor is freed."""


def get_device_properties(device: Device = None) -> DeviceProperties:
    backend = _runtime.describe()
    found = backend["devices"][index_of(device)]
    return DeviceProperties(found["name"], found["total_memory"], backend["platform"])


def get_device_name(device: Device = None) -> str:
    return get_device_properties(device).name


def get_device_capability(device: Device = None) -> tuple[int, int]:
    """This does not start the runtime."""
    index_of(device)
    return DeviceProperties.major, DeviceProperties.minor


def set_sync_debug_mode(debug_mode: int | str) -> None:
    """Have each call that waits for the device "warn" (1) or raise an "error" (2)."""
    mode = _SYNC_MODES.index(debug_mode) if debug_mode in _SYNC_MODES else debug_mode
    if mode not in range(len(_SYNC_MODES)):
        raise RuntimeError(f"debug_mode is {debug_mode!r}, but must be 0 to 2 or in {_SYNC_MODES}")
    _runtime.command("set_sync_debug_mode", mode=int(mode))


def get_sync_debug_mode() -> int:
    return int(_runtime.command("sync_debug_mode"))


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def is_tf32_supported() -> bool:
    return True


# Dynamo cannot trace these. This is `assume_constant_result`, which would import Dynamo at load.
for _constant in (is_available, device_count, get_device_capability, get_device_name):
    vars(_constant)["_dynamo_marked_constant"] = True
