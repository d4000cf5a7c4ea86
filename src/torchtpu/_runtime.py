"""Starts the Go core at the first use of the device, and sends it commands."""

import atexit
import ctypes
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torchtpu import _abi, _world
from torchtpu._host import describe_host
from torchtpu._messages import Backend, Chip, Description
from torchtpu._shim import NATIVE, shim

_NEWEST_TESTED_TORCH = 2, 16

_lock = threading.RLock()
_core: ctypes.CDLL | None = None
# The process that loaded Go. Any other is a forked child, in which Go does not work.
_owner: int | None = None
_description: Description | None = None
_on_start: list[Callable[[], object]] = []


def was_started() -> bool:
    """Say whether this process or its parent has. Unlike `is_started`, Dynamo can trace this."""
    return _description is not None


def is_started() -> bool:
    return was_started() and not is_forked()


def is_forked() -> bool:
    return _owner not in (None, os.getpid())


def _load_core() -> ctypes.CDLL:
    global _core, _owner
    if _core is None:
        try:
            _core, _owner = _abi.load(NATIVE / "libtorchtpu.so", "core"), os.getpid()
        except OSError as error:
            raise RuntimeError(
                f"torchtpu could not load its core ({error}): install torchtpu-go again."
            ) from None
    return _core


def _send(name: str, **arguments: object) -> Any:
    return _abi.send(_load_core(), name, arguments)


def command(name: str, **arguments: object) -> Any:
    """Send a command to the Go core, which is started if need be."""
    start()
    return _send(name, **arguments)


def ask(name: str, **arguments: object) -> Any:
    """Send a command that needs only to know the host, and starts no backend."""
    return _send(name, host=describe_host(), **arguments)


def choose_backend() -> Backend:
    """Return the backend that would start."""
    backend: Backend = ask("choose_backend")
    return backend


@dataclass
class _Aim:
    topology: str = ""
    """That of the slice that this process is planning for, if it is."""

    def chip(self) -> Chip:
        """Return the TPU that JAX's functions are exported for."""
        chip: Chip = ask("chip", topology=self.topology)
        return chip


aim = _Aim()


def when_started(action: Callable[[], object]) -> None:
    """Act now if the runtime has started, and else if it ever does."""
    action() if is_started() else _on_start.append(action)


def describe() -> Description:
    """Return the backend's platform and devices."""
    start()
    assert _description is not None
    return _description


def untested_torch() -> str | None:
    """Return a notice if the installed torch is newer than any that has been tested."""
    if tuple(map(int, torch.__version__.split(".")[:2])) <= _NEWEST_TESTED_TORCH:
        return None
    newest = ".".join(map(str, _NEWEST_TESTED_TORCH))
    return f"torch {torch.__version__} is newer than {newest}, the newest that has been tested"


def start(world: _world.World | None = None) -> None:
    """Start the backend, as a rank of the given world, or else of the one that a launcher set."""
    global _description
    if is_forked():
        raise RuntimeError(
            "tpu cannot be used in a forked child of a process that has used it: "
            "start workers with multiprocessing's 'spawn' method. "
            "See errors.md#a-forked-child in torchtpu's manual."
        )
    with _lock:
        if _description is not None:
            return
        bridge = shim()
        core, host = _load_core(), describe_host()
        # The CPU plugin cannot join other processes.
        world = world or _world.from_environment()
        if world and not choose_backend()["is_on_host"]:
            host["world"] = world.place()
            if world.share_store():
                core.torchtpu_use_store(bridge.torchtpu_store)
        description: Description = _send("start", host=host)
        bridge.torchtpu_attach(core.torchtpu_exchange, core.torchtpu_watch, core.torchtpu_backlog)
        bridge.torchtpu_mark_started(len(description["devices"]))
        _description = description
        atexit.register(_at_exit)
        while _on_start:
            _on_start.pop(0)()
        if os.environ.get("LOCAL_RANK", "0") != "0":
            return
        if notice := untested_torch():
            print(f"torchtpu: {notice}. `torchtpu doctor` checks it.", file=sys.stderr)
        if description["platform"] != "tpu":
            platform = description["platform"].upper()
            print(
                f"torchtpu: 'tpu' runs on XLA's {platform} backend, not on a TPU", file=sys.stderr
            )


def _at_exit() -> None:
    """Leave the stop to the end of the process, since other exit handlers may use the device."""
    if is_started():
        _send("drain")
        shim().torchtpu_stop_at_exit(_load_core().torchtpu_stop, ctypes.pythonapi.Py_AtExit)
