"""Control over the padding of sizes that change."""

import contextlib
import enum
from collections.abc import Iterator

from torchtpu._runtime import command


class Padding(enum.Enum):
    AUTO = 0
    OFF = 1
    POISON = 2
    """As AUTO, with NaN and extreme integers in the padding. It is for tests."""
    FORCE = 3
    """As POISON, for every size from its first use."""


@contextlib.contextmanager
def padding(mode: Padding) -> Iterator[None]:
    """Set when the programs of a block are padded, for all threads."""
    outer = command("swap_padding", padding=Padding(mode).value)
    try:
        yield
    finally:
        command("swap_padding", padding=outer)
