"""Finds the line of the user's script that an op comes from."""

import contextlib
import functools
import site
import sys
import sysconfig
import threading
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from torchtpu._shim import shim

_LIBRARIES = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
    str(Path(__file__).parent),
)

# The Go core knows a line by its place in this list, and zero as none.
lines: list[tuple[str, int]] = [("", 0)]
# A line has a second place for when a checkpoint runs it again. This maps that to its first.
recomputing: dict[int, int] = {}
# The threads that have a report open.
_watchers: list[int] = []


@functools.cache
def is_users(file: str) -> bool:
    return not file.startswith("<frozen") and not any(map(Path(file).is_relative_to, _LIBRARIES))


@functools.cache
def _id_of(file: str, line: int) -> int:
    lines.append((file, line))
    return len(lines) - 1


def _innermost(frame: FrameType | None) -> int:
    while frame and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return _id_of(frame.f_code.co_filename, frame.f_lineno) if frame else 0


@functools.cache
def _again(usual: int) -> int:
    lines.append(lines[usual])
    recomputing[len(lines) - 1] = usual
    return len(lines) - 1


def _is_recomputing(frame: FrameType | None) -> bool:
    """A reentrant checkpoint runs its function again, and then a backward pass of its own."""
    while frame and frame.f_code.co_name != "_engine_run_backward":
        is_checkpoint = frame.f_globals.get("__name__") == "torch.utils.checkpoint"
        if is_checkpoint and frame.f_code.co_name in ("recompute_fn", "backward"):
            return True
        frame = frame.f_back
    return False


def call_site() -> int:
    """A thread of autograd's runs no script, so its ops belong to the line that waits for it."""
    found = _innermost(sys._getframe())
    for watcher in _watchers[-1:]:
        found = found or _innermost(sys._current_frames().get(watcher))
    return _again(found) if _is_recomputing(sys._getframe()) else found


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """Have each request in a block name its line."""
    _watchers.append(threading.get_ident())
    shim().torchtpu_count_reports(1)
    try:
        yield
    finally:
        shim().torchtpu_count_reports(-1)
        _watchers.remove(threading.get_ident())
