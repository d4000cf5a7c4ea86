"""Graphs: work that is captured once, and then replayed as one launch with no Python."""

import itertools
import os
import sys

import torch

from torchtpu import _shim
from torchtpu.tpu.streams import StreamContext

# XLA lays out the memory of each program, so a pool is only a token that scripts pass around.
Pool = tuple[int, int]

_ERROR_MODES = ("global", "thread_local", "relaxed")
_pools = itertools.count(1)


def graph_pool_handle() -> Pool:
    return 0, next(_pools)


def is_current_stream_capturing() -> bool:
    """Return whether the current device is being captured. This does not start the runtime."""
    return bool(_shim.shim().torchtpu_is_capturing())


class TPUGraph:
    """The counterpart of `torch.cuda.CUDAGraph`."""

    # Go knows the graph by this. Zero is no graph.
    _id = 0

    def __init__(self, keep_graph: bool = False) -> None:
        _shim.shim()

    def capture_begin(self, pool: Pool | None = None, capture_error_mode: str = "global") -> None:
        """Record the current device's work from now on, and run none of it."""
        if capture_error_mode not in _ERROR_MODES:
            raise RuntimeError(
                f"capture_error_mode={capture_error_mode!r} is not understood: "
                f"use one of {', '.join(_ERROR_MODES)}"
            )
        self._id = torch.ops.torchtpu.begin_graph(self._id)
        self._pool = pool or graph_pool_handle()

    def capture_end(self) -> None:
        torch.ops.torchtpu.end_graph(self._id)

    def instantiate(self) -> None:
        """Only check that there is a capture: it is compiled by its first replay."""
        torch.ops.torchtpu.require_graph(self._id)

    def replay(self) -> None:
        """Launch the captured work on the present values of its tensors. This does not wait."""
        torch.ops.torchtpu.replay_graph(self._id)

    def reset(self) -> None:
        """Drop the capture, even one that has not ended, so that another can be made."""
        dropped, self._id = self._id, 0
        torch.ops.torchtpu.drop_graph(dropped)

    def pool(self) -> Pool:
        torch.ops.torchtpu.require_graph(self._id)
        return self._pool

    def register_generator_state(self, generator: "torch.Generator") -> None:
        """Do nothing: a capture finds the generators that its ops use."""

    def enable_debug_mode(self) -> None:
        """Do nothing: `debug_dump` always works."""

    def debug_dump(self, debug_path: str | os.PathLike[str]) -> None:
        """Write the graph's StableHLO to a file."""
        torch.ops.torchtpu.dump_graph(self._id, os.fspath(debug_path))

    def __reduce__(self) -> str:
        raise TypeError("a TPUGraph cannot be copied or pickled")

    def __del__(self) -> None:
        if self._id and not sys.is_finalizing():
            self.reset()


class graph:
    """Capture a block's work into a `TPUGraph`. If the block raises, the graph is left empty."""

    def __init__(
        self,
        tpu_graph: TPUGraph,
        pool: Pool | None = None,
        stream: torch.Stream | None = None,
        capture_error_mode: str = "global",
    ) -> None:
        self.tpu_graph, self.pool, self.capture_error_mode = tpu_graph, pool, capture_error_mode
        self.stream_context = StreamContext(stream)

    def __enter__(self) -> None:
        self.stream_context.__enter__()
        try:
            self.tpu_graph.capture_begin(self.pool, self.capture_error_mode)
        except BaseException:
            self.stream_context.__exit__()
            raise

    def __exit__(self, exception_type: object, *_: object) -> None:
        try:
            self.tpu_graph.reset() if exception_type else self.tpu_graph.capture_end()
        finally:
            self.stream_context.__exit__()
