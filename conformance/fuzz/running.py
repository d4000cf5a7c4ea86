"""Runs a program on one device."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from conformance.fuzz.program import PRELUDE, Program

Layout = tuple[torch.dtype, list[int], list[int], bool]
Results = dict[str, tuple[Layout, torch.Tensor]]


@dataclasses.dataclass(frozen=True)
class Raised:
    kind: str
    message: str


Outcome = Results | Raised


@functools.cache
def _prelude() -> dict[str, Any]:
    names: dict[str, Any] = {"__name__": "__fuzzed__"}
    exec(PRELUDE, names)
    return names


def load(program: Program) -> Callable[[str], Outcome]:
    """Return a function that runs the program on the device that it names."""
    names = dict(_prelude())
    exec(program.text("run"), names)

    def run(device: str) -> Outcome:
        try:
            with warnings.catch_warnings(action="ignore"):
                results: Results = names["run"](device)
            if device == "tpu":
                torch.get_device_module(device).synchronize()
        except Exception as error:
            if device == "tpu":
                # A second fault in the data would otherwise be blamed on the next program.
                with contextlib.suppress(Exception):
                    torch.get_device_module(device).synchronize()
            return Raised(type(error).__name__, str(error).strip().partition("\n")[0])
        return results

    return run
