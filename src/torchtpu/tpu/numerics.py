"""The precision of float32 products."""

import contextlib
import enum
from collections.abc import Iterator

from torchtpu._runtime import command


class Precision(enum.Enum):
    """One, three or six bfloat16 passes on a TPU. The CPU backend always uses true float32."""

    DEFAULT = 0
    HIGH = 1
    HIGHEST = 2


@contextlib.contextmanager
def precision(level: Precision) -> Iterator[None]:
    """Set the precision of the products and convolutions in a block, for all threads."""
    outer = command("swap_precision", precision=Precision(level).value)
    try:
        yield
    finally:
        command("swap_precision", precision=outer)
