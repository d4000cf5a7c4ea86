"""When recorded ops run."""

import contextlib
import enum
from collections.abc import Iterator

from torchtpu._blocks import choosing
from torchtpu._runtime import command
from torchtpu._shim import shim


class EagerMode(enum.Enum):
    DEFER_AND_FUSE = 0
    DEFER_NEVER = 1
    """Each op is a program of its own."""
    DEFER_NEVER_AND_LAUNCH_BLOCKING = 2
    """Each op is also waited for, so that a fault in its data is raised at its call."""


def get_eager_mode() -> EagerMode:
    return EagerMode(command("eager_mode", thread=shim().torchtpu_thread()))


def assign_eager_mode(mode: EagerMode) -> None:
    command("set_eager_mode", thread=shim().torchtpu_thread(), eager_mode=EagerMode(mode).value)


@contextlib.contextmanager
def set_eager_mode(mode: EagerMode) -> Iterator[None]:
    """Set the mode of a block."""
    with choosing({"eager_mode": EagerMode(mode).value}):
        yield
