"""`torch.tpu.profiler`: names for XProf and torch.profiler."""

import contextlib
from collections.abc import Iterator

import torch

from torchtpu._blocks import choosing

# Under torch.compile, each open scope marks the nodes of the graph with a key that starts so.
ANNOTATION = "tpu scope "


@contextlib.contextmanager
def named_scope(name: str) -> Iterator[None]:
    """Put a name before those of a block's ops in programs. Scopes nest."""
    if torch.compiler.is_compiling():
        with torch.fx.traceback.annotate({ANNOTATION + name: name}):
            yield
        return
    with choosing({"scope": name}), torch.profiler.record_function(name):
        yield
