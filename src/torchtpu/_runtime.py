"""Starts the Go core at the first use of the device, and sends it commands."""

import atexit
import ctypes
import importlib.util
import json
import os
import sys
import threading
from pathlib import Path
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook

from _torchtpu_autoload import count_gpus, count_tpus
from torchtpu._shim import NATIVE, shim

# Each plugin's top-level package, and its library in there. Importing one may import JAX.
_PLUGINS = {
    "cpu": ("xla_plugins", "xla_cpu_pjrt/xla_cpu_pjrt.so"),
    "tpu": ("libtpu", "libtpu.so"),
    "cuda": ("jax_plugins", "xla_cuda*/xla_cuda_plugin.so"),
}

_lock = threading.RLock()
_core: ctypes.CDLL | None = None
# The process that loaded Go. Any other is a forked child, in which Go does not work.
_owner: int | None = None
_description: dict[str, Any] | None = None


def installed_plugins() -> dict[str, str]:
    found = {}
    for backend, (package, pattern) in _PLUGINS.items():
        spec = importlib.util.find_spec(package)
        for folder in (spec and spec.submodule_search_locations) or []:
            for library in sorted(Path(folder).glob(pattern)):
                found[backend] = str(library)
    return found


def is_started() -> bool:
    return _description is not None and not is_forked()


def is_forked() -> bool:
    return _owner not in (None, os.getpid())


def _load_core() -> ctypes.CDLL:
    global _core, _owner
    if _core is None:
        _core, _owner = ctypes.CDLL(str(NATIVE / "libtorchtpu.so")), os.getpid()
        _core.torchtpu_command.restype = ctypes.c_void_p
    return _core


def _send(name: str, **arguments: object) -> Any:
    core = _load_core()
    text = core.torchtpu_command(json.dumps({"name": name, **arguments}).encode())
    reply = json.loads(ctypes.string_at(text))
    core.torchtpu_free(ctypes.c_void_p(text))
    if "error" in reply:
        raise RuntimeError(reply["error"])
    return reply["result"]


def command(name: str, **arguments: object) -> Any:
    """Send a command to the Go core, which is started if need be."""
    start()
    return _send(name, **arguments)


def describe() -> dict[str, Any]:
    """Return the backend's platform and devices."""
    start()
    assert _description is not None
    return _description


def start() -> None:
    global _description
    if is_forked():
        raise RuntimeError(
            "tpu cannot be used in a forked child of a process that has used it: "
            "start workers with multiprocessing's 'spawn' method."
        )
    with _lock:
        if _description is not None:
            return
        bridge = shim()
        host = {
            "environment": dict(os.environ),
            "plugins": installed_plugins(),
            "has_tpu": count_tpus() > 0,
            "has_gpu": count_gpus() > 0,
        }
        description = _send("start", host=host)
        core = _load_core()
        bridge.torchtpu_attach(core.torchtpu_exchange, core.torchtpu_release)
        bridge.torchtpu_mark_started(len(description["devices"]))
        _description = description
        atexit.register(_stop)
        register_optimizer_step_post_hook(_end_step)
        if description["platform"] != "tpu":
            platform = description["platform"].upper()
            print(
                f"torchtpu: 'tpu' runs on XLA's {platform} backend, not on a TPU", file=sys.stderr
            )


def _end_step(*_: object) -> None:
    """Cut after an optimizer step, so that every step of a loop yields the same programs."""
    if is_started():
        _send("end_step")


def _stop() -> None:
    if is_started():
        try:
            _send("stop")
        except RuntimeError as error:
            print(f"torchtpu: work whose result was never read failed: {error}", file=sys.stderr)
