"""Hands the runtime's launches and compiles to torch.profiler."""

from typing import Any

import torch

from torchtpu import _runtime

_is_profiling = False


def begin() -> None:
    global _is_profiling
    _is_profiling = True
    _runtime.when_started(lambda: _runtime.command("swap_timeline", on=_is_profiling))


def end() -> None:
    """Wait for the device, and report its launches in one row and the compiles in others."""
    global _is_profiling
    _is_profiling = False
    if not _runtime.is_started():
        return
    rows: list[list[dict[str, Any]]] = []
    for span in sorted(_runtime.command("swap_timeline", on=False) or [], key=lambda s: s["start"]):
        for row in rows:
            if row[-1]["is_launch"] == span["is_launch"] and row[-1]["end"] <= span["start"]:
                row.append(span)
                break
        else:
            rows.append([span])
    for row in rows:
        torch.ops.torchtpu.report_row(*([s[key] for s in row] for key in ("name", "start", "end")))
