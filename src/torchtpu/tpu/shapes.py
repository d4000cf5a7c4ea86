"""Control over the padding of sizes that change."""

import contextlib
import enum
from collections.abc import Iterator

from torchtpu._blocks import choosing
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
    """Set when the programs of a block are padded."""
    with choosing({"padding": Padding(mode).value}):
        yield


def history() -> str:
    """Describe what earlier work has taught `tpu` about the script's sizes."""
    text: str = command("history")
    return text


def reset_history() -> None:
    """Pad later work as a new process would. Compiled programs are kept."""
    command("reset_history")
