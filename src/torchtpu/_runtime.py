"""Starts the Go core at the first use of the device, and sends it commands."""

import atexit
import ctypes
import json
import os
import sys
import threading
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from torchtpu._host import describe_host
from torchtpu._shim import NATIVE, shim

_lock = threading.RLock()
_core: ctypes.CDLL | None = None
# The process that loaded Go. Any other is a forked child, in which Go does not work.
_owner: int | None = None
_description: dict[str, Any] | None = None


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


def upkeep_cache(action: str) -> dict[str, Any] | None:
    """Act on the cache on disk, without starting a backend. None means that it is off."""
    summary: dict[str, Any] | None = _send("cache", host=describe_host(), action=action)
    return summary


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
        description = _send("start", host=describe_host())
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
    if not torch.compiler.is_compiling() and is_started():
        _send("end_step")


def _stop() -> None:
    if is_started():
        try:
            if warning := _send("stop"):
                print(f"torchtpu: {warning}", file=sys.stderr)
        except RuntimeError as error:
            print(f"torchtpu: work whose result was never read failed: {error}", file=sys.stderr)
