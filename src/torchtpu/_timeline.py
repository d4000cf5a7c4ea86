"""Hands the runtime's launches and compiles to torch.profiler."""

import torch

from torchtpu import _runtime
from torchtpu._messages import Interval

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
    intervals: list[Interval] = _runtime.command("swap_timeline", on=False) or []
    rows: list[list[Interval]] = []
    for interval in sorted(intervals, key=lambda s: s["start"]):
        for row in rows:
            if (
                row[-1]["is_launch"] == interval["is_launch"]
                and row[-1]["end"] <= interval["start"]
            ):
                row.append(interval)
                break
        else:
            rows.append([interval])
    for row in rows:
        torch.ops.torchtpu.report_row(
            [s["name"] for s in row], [s["start"] for s in row], [s["end"] for s in row]
        )
