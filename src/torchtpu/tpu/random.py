"""The default random generators. Seeding them does not start the runtime."""

from collections.abc import Iterable

import torch

from torchtpu import _shim
from torchtpu.tpu.devices import Device, device_count, index_of, is_available


def default_generator(device: Device = None) -> "torch.Generator":
    _shim.shim()
    generator: torch.Generator = torch.ops.torchtpu.default_generator(index_of(device))
    return generator


def manual_seed(seed: int) -> None:
    if is_available():
        default_generator().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    if is_available():
        _shim.shim().torchtpu_seed_all(int(seed))


def seed() -> None:
    default_generator().seed()


def seed_all() -> None:
    manual_seed_all(default_generator().seed())


def initial_seed() -> int:
    return default_generator().initial_seed()


def get_rng_state(device: Device = "tpu") -> torch.Tensor:
    return default_generator(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: Device = "tpu") -> None:
    default_generator(device).set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
