"""Puts the device's launches and compiles into torch.profiler's tables and traces."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torchtpu import _timeline
from torchtpu._patching import patch

_Function = Callable[..., Any]


def apply() -> None:
    _profile_the_runtime.apply()
    _trace_spans_of_the_cpu.apply()
    _count_launches_as_device_time.apply()
    _sort_by_the_devices_name.apply()
    _give_the_device_a_track.apply()


@patch(
    "torch.autograd.profiler:profile._start_trace",
    "torch.autograd.profiler:profile.__exit__",
    otherwise="profiles lack the device's launches and compiles",
)
def _profile_the_runtime(start: _Function, stop: _Function) -> tuple[_Function, _Function]:
    """The profiler has no hook, short of a Kineto plugin, at which a device can add its work."""

    def start_with_tpu(self: Any) -> None:
        _timeline.begin()
        start(self)

    def stop_with_tpu(self: Any, *exception: object) -> Any:
        if self.enabled:
            _timeline.end()
        return stop(self, *exception)

    return start_with_tpu, stop_with_tpu


@patch(
    "torch.autograd.profiler:profile._prepare_trace",
    otherwise="a profile of tpu needs torch.profiler, with the CPU among its activities",
)
def _trace_spans_of_the_cpu(prepare: _Function) -> _Function:
    """The launches are reported as such spans. The legacy profiler would time each op instead."""

    def prepare_for_tpu(self: Any) -> None:
        if self.use_device == "tpu":
            self.kineto_activities.add(torch.profiler.ProfilerActivity.CPU)
            self.profiler_kind = torch._C._profiler.ProfilerState.KINETO
        prepare(self)

    return prepare_for_tpu


@patch(
    "torch.autograd.profiler:profile._parse_kineto_results",
    otherwise="the profiler's table has no columns for the device",
)
def _count_launches_as_device_time(parse: _Function) -> _Function:
    """A backend can report its spans only as work of the CPU."""

    def parse_with_launches(self: Any, *rest: Any, **named: Any) -> Any:
        events = parse(self, *rest, **named)
        launches = [event for event in events if event.name.startswith("tpu::launch(")]
        if launches and self.use_device in (None, "tpu"):
            self.use_device = "tpu"
            for event in events:
                event.use_device = "tpu"
            for launch in launches:
                launch.device_type = torch._C._autograd.DeviceType.PrivateUse1
        return events

    return parse_with_launches


@patch(
    "torch.autograd.profiler_util:EventList.table",
    otherwise='the profiler needs sort_by="device_time_total"',
)
def _sort_by_the_devices_name(table: _Function) -> _Function:
    """PyTorch takes the names of a fixed list of devices for "device"."""

    @functools.wraps(table)
    def table_for_tpu(events: Any, sort_by: str | None = None, *rest: Any, **named: Any) -> Any:
        return table(events, sort_by and sort_by.replace("tpu", "device"), *rest, **named)

    return table_for_tpu


@patch(
    "torch.autograd.profiler:profile.export_chrome_trace",
    otherwise="a trace shows the device's launches among the threads of the CPU",
)
def _give_the_device_a_track(export: _Function) -> _Function:
    """Kineto writes the file itself, and puts each span under the thread that reported it."""

    @functools.wraps(export)
    def export_with_track(self: Any, path: Any, *rest: Any, **named: Any) -> None:
        export(self, path, *rest, **named)
        _timeline.move_to_own_track(path)

    return export_with_track
