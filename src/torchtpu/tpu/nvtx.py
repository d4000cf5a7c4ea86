"""`torch.tpu.nvtx`: ranges and marks, which show in torch.profiler."""

import contextlib
import itertools
import threading
from collections.abc import Iterator

from torch.profiler import record_function

__all__ = ["mark", "range", "range_end", "range_pop", "range_push", "range_start"]


class _Pushed(threading.local):
    def __init__(self) -> None:
        self.ranges: list[int] = []


_pushed = _Pushed()
_open: dict[int, record_function] = {}
_ids = itertools.count(1)


def range_start(msg: str) -> int:
    _open[range_id := next(_ids)] = record_function(msg).__enter__()
    return range_id


def range_end(range_id: int) -> None:
    _open.pop(range_id).__exit__(None, None, None)


def range_push(msg: str) -> int:
    """Open a range within this thread's others, and return its depth."""
    _pushed.ranges.append(range_start(msg))
    return len(_pushed.ranges) - 1


def range_pop() -> int:
    """End this thread's innermost range and return its depth, or -1 if there is none."""
    if not _pushed.ranges:
        return -1
    range_end(_pushed.ranges.pop())
    return len(_pushed.ranges)


def mark(msg: str) -> None:
    range_end(range_start(msg))


@contextlib.contextmanager
def range(msg: str, *args: object, **kwargs: object) -> Iterator[None]:
    with record_function(msg.format(*args, **kwargs)):
        yield
