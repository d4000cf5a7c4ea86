"""The precision of float32 products."""

import contextlib
import enum
from collections.abc import Iterator

from torchtpu._blocks import choosing


class Precision(enum.Enum):
    """One, three or six bfloat16 passes on a TPU. The CPU backend always uses true float32."""

    DEFAULT = 0
    HIGH = 1
    HIGHEST = 2


@contextlib.contextmanager
def precision(level: Precision) -> Iterator[None]:
    """Set the precision of a block's matmuls and convolutions, whatever PyTorch's settings say."""
    with choosing({"precision": Precision(level).value}):
        yield
