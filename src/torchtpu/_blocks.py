"""Settings that hold for a `with` block. Go keeps them, so threads may overlap in any order."""

import contextlib
from collections.abc import Iterator

from torchtpu._messages import Choices
from torchtpu._runtime import command
from torchtpu._shim import shim


def begin(choices: Choices, *, private: bool = False) -> int:
    """Unless they are private, the choices also apply to the threads that have made none."""
    thread = shim().torchtpu_thread()
    block: int = command("begin_block", thread=thread, choices=choices, private=private)
    return block


@contextlib.contextmanager
def choosing(choices: Choices, *, private: bool = False) -> Iterator[None]:
    block = begin(choices, private=private)
    try:
        yield
    finally:
        command("end_block", id=block)
