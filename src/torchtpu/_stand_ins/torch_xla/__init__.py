"""Stands in for PyTorch/XLA, with `tpu` as its device."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torchtpu import _as_cuda, tpu

_as_cuda.serve_xla()

from . import runtime  # noqa: E402
from .core import xla_model  # noqa: E402
from .distributed import xla_multiprocessing  # noqa: E402

# Each release of PyTorch/XLA has the number of the PyTorch that it is for.
__version__ = str(torch.__version__).partition("+")[0]

__all__ = ["runtime"]

device = xla_model.xla_device
device_count = tpu.device_count


def devices() -> list[torch.device]:
    return [torch.device("tpu", index) for index in range(device_count())]


def sync(wait: bool = False, reset_scope: bool = True) -> None:
    xla_model.mark_step(wait)


def manual_seed(seed: int, device: Any = None) -> None:
    xla_model.set_rng_state(seed, device)


@contextlib.contextmanager
def step() -> Iterator[None]:
    yield
    sync()


def compile(f: Callable[..., Any] | None = None, **_options: object) -> Any:
    """A block's ops form programs by themselves, so this only ends a step after it."""
    return step() if f is None else step()(f)


def launch(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    start_method: str = "spawn",
    debug_single_process: bool = False,
) -> None:
    count = 1 if debug_single_process else None
    xla_multiprocessing.spawn(fn, args, count, start_method=start_method)
