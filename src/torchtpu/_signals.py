"""Holds Python's signal handlers back while a trace runs.

Python runs a handler between any two bytecodes. Within a trace its tensors would be taken for
stand-ins, and its exception for a failure of the traced code.
"""

import contextlib
import ctypes
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

_Handler = Callable[[int, FrameType | None], Any]
_SIGNALS = sorted(signal.valid_signals())
_libc = ctypes.CDLL(None)


def _install(number: int, handler: _Handler) -> None:
    """Change Python's handler alone. The system's may have other flags, or be a profiler's own."""
    action = ctypes.create_string_buffer(256)
    _libc.sigaction(number, None, action)
    signal.signal(number, handler)
    _libc.sigaction(number, action, None)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Run the handlers of the signals that arrive during a block when it ends."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers: dict[int, _Handler] = {
        n: handler for n in _SIGNALS if callable(handler := signal.getsignal(n))
    }
    arrived: dict[int, FrameType | None] = {}
    is_open = True

    def hold(number: int, frame: FrameType | None) -> None:
        if is_open:
            arrived[number] = frame
        else:
            # Another signal's exception cut the restoring below short.
            _install(number, handlers[number])
            handlers[number](number, frame)

    try:
        for number in handlers:
            _install(number, hold)
        yield
    finally:
        is_open = False
        for number, handler in handlers.items():
            if signal.getsignal(number) is hold:
                _install(number, handler)
        with contextlib.ExitStack() as each_even_if_one_raises:
            for number, frame in reversed(arrived.items()):
                each_even_if_one_raises.callback(handlers[number], number, frame)
