"""Hands the runtime's launches and compiles to torch.profiler."""

import json
from pathlib import Path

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


def move_to_own_track(path: str | Path) -> None:
    """Rewrite a Chrome trace so that the launches are the device's, as kernels are a GPU's."""
    data = Path(path).read_bytes()
    if b'"tpu::launch(' not in data:
        return
    trace = json.loads(data.decode(errors="replace"), strict=False)
    events = trace["traceEvents"]
    rows: dict[int, int] = {}
    for event in events:
        if event.get("name", "").startswith("tpu::launch("):
            # As for a GPU, the track's id is the device's index, which no process has.
            event.update(cat="kernel", pid=0, tid=rows.setdefault(event["tid"], len(rows)))
    names = [
        ("process_name", 0, "tpu"),
        *(("thread_name", row, "launches") for row in rows.values()),
    ]
    events += [
        {"ph": "M", "name": kind, "pid": 0, "tid": row, "args": {"name": name}}
        for kind, row, name in names
    ]
    Path(path).write_text(json.dumps(trace), "utf-8")
