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


def _captured(function: Callable[..., Any], device: str, **options: Any) -> Any:
    return torch.compile(function, backend="aot_eager", **options)


def load(program: Program, only_capture: bool = False) -> Callable[[str], Outcome]:
    """Return a function that runs the program on the device that it names.

    With `only_capture`, a compiled program is captured, and PyTorch's own kernels run its graphs.
    """
    names = dict(_prelude())
    if only_capture:
        names["compiled"] = _captured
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
