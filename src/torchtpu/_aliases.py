"""The other names that `tpu` goes by, in a process that runs a script for another device."""

import os
from pathlib import Path
from typing import Any

import torch

from torchtpu._shim import shim

VARIABLE = "TORCH_TPU_AS_CUDA"
# The packages in this folder take the place of those that need CUDA or PyTorch/XLA.
STAND_INS = str(Path(__file__).parent / "_stand_ins")

_CHOICES = {"1": True, "true": True, "0": False, "false": False}

device_types: list[str] = []


def is_asked_for(default: str = "0") -> bool:
    value = os.environ.get(VARIABLE, "").strip().lower() or default
    if value not in _CHOICES:
        raise RuntimeError(
            f"{VARIABLE}={os.environ[VARIABLE]!r} is not understood: "
            f"use one of {', '.join(_CHOICES)}"
        )
    return _CHOICES[value]


def pass_on() -> None:
    """Have every process that this one starts take `tpu` for CUDA."""
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    others = [path for path in paths if path not in ("", STAND_INS)]
    os.environ[VARIABLE] = os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "1"
    os.environ["PYTHONPATH"] = os.pathsep.join([STAND_INS, *others])
    # Transformers and Accelerate would take the stand-in for PyTorch/XLA itself.
    os.environ["USE_TORCH_XLA"] = "0"
    # Transformers would fetch kernels for a GPU, for each model that is loaded to "cuda".
    os.environ["USE_HUB_KERNELS"] = "0"


def add(device_type: str) -> None:
    """Have each op that is given a device of this type use `tpu`."""
    if device_type not in device_types:
        shim().torchtpu_alias_device(device_type.encode())
        device_types.append(device_type)


def renamed(value: Any) -> Any:
    """Return `tpu` for a device or a string that names an alias, and anything else as it is."""
    if isinstance(value, torch.device) and value.type in device_types:
        return torch.device("tpu", value.index)
    if isinstance(value, str):
        kind, colon, index = value.partition(":")
        if kind in device_types and (not colon or index.isdecimal()):
            return f"tpu{colon}{index}"
    return value
