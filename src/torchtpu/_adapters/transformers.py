"""Serves the parts of Transformers, and so of TRL, that know only a fixed list of devices."""

import functools
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from torchtpu._patching import patch
from torchtpu.tpu import random, streams

_Function = Callable[..., Any]


def adapt_trainer(_trainer: ModuleType) -> None:
    _checkpoint_the_generator.apply()


def adapt_caches(_cache_utils: ModuleType) -> None:
    _find_our_default_stream.apply()


@patch("torch.cuda:default_stream", otherwise="Transformers' offloaded cache raises on tpu")
def _find_our_default_stream(on_cuda: _Function) -> _Function:
    """An offloaded cache asks CUDA for the stream of any device, and CUDA would refuse ours."""

    @functools.wraps(on_cuda)
    def default_stream(device: Any = None) -> Any:
        is_ours = isinstance(device, torch.device) and device.type == "tpu"
        return (streams.default_stream if is_ours else on_cuda)(device)

    return default_stream


def _file_of(trainer: Any, checkpoint: str) -> Path:
    return Path(checkpoint, f"tpu_rng_state_{trainer.args.process_index}.pth")


@patch(
    "transformers.trainer:Trainer._save_rng_state",
    "transformers.trainer:Trainer._load_rng_state",
    otherwise="a run that Trainer resumes on tpu draws other dropout than an unbroken one",
)
def _checkpoint_the_generator(save: _Function, load: _Function) -> tuple[_Function, _Function]:
    """Trainer saves the generators of a fixed list of devices.

    Ours has a file of its own, so it does not disturb a release that has added `tpu` to that list.
    """

    @functools.wraps(save)
    def save_ours_too(trainer: Any, output_dir: str) -> None:
        save(trainer, output_dir)
        if trainer.args.device.type == "tpu":
            torch.save(random.get_rng_state(trainer.args.device), _file_of(trainer, output_dir))

    @functools.wraps(load)
    def load_ours_too(trainer: Any, checkpoint: str | None) -> None:
        load(trainer, checkpoint)
        device = trainer.args.device
        if device.type == "tpu" and checkpoint and _file_of(trainer, checkpoint).is_file():
            state = torch.load(_file_of(trainer, checkpoint), weights_only=True)
            random.set_rng_state(state, device)

    return save_ours_too, load_ours_too
