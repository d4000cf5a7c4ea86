"""Numbers the functions that ops call: the segments of compiled graphs, and JAX's exports."""

import itertools
import weakref

from torchtpu._runtime import command, is_started

_numbers = itertools.count(1)


def _drop(number: int) -> None:
    # A forked child collects its parent's objects too.
    if is_started():
        command("drop_function", number=number)


def number_for(function: object) -> int:
    """Return a new number. What Go builds under it is freed when the function is."""
    number = next(_numbers)
    weakref.finalize(function, _drop, number).atexit = False
    return number
