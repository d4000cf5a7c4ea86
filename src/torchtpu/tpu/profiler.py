"""`torch.tpu.profiler`: names for XProf and torch.profiler."""

import contextlib
from collections.abc import Iterator

import torch

from torchtpu._runtime import command

# Under torch.compile, each open scope marks the nodes of the graph with a key that starts so.
ANNOTATION = "tpu scope "
_open: list[str] = []


@contextlib.contextmanager
def named_scope(name: str) -> Iterator[None]:
    """Put a name before those of a block's ops in programs, for all threads. Scopes nest."""
    if torch.compiler.is_compiling():
        with torch.fx.traceback.annotate({ANNOTATION + name: name}):
            yield
        return
    enclosing = _open.copy()
    _open.append(name)
    outer = command("swap_scope", scope="/".join(_open))
    try:
        with torch.profiler.record_function(name):
            yield
    finally:
        _open[:] = enclosing
        command("swap_scope", scope=outer)
