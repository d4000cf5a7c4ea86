"""Streams and events. All of a device's streams share one queue, so they order nothing."""

from typing import Any, Self

import torch

from torchtpu.tpu.devices import Device, index_of


class Stream(torch.Stream):
    def __new__(cls, device: Device = None, priority: int = 0, **identity: Any) -> Self:
        identity = identity or {
            "device": torch.device("tpu", index_of(device)),
            "priority": priority,
        }
        return super().__new__(cls, **identity)


class _EventType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.Event) and instance.device.type == "tpu"


class Event(torch.Event, metaclass=_EventType):
    """It makes a plain `torch.Event`, since `elapsed_time` refuses the instances of a subclass."""

    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> Any:
        if interprocess:
            raise ValueError("an event on tpu cannot be shared between processes")
        return torch.Event("tpu", enable_timing=enable_timing, blocking=blocking)


def current_stream(device: Device = None) -> Stream:
    found = torch.accelerator.current_stream(index_of(device))
    return _with_id(found, found.stream_id)


def default_stream(device: Device = None) -> Stream:
    return _with_id(current_stream(device), 0)


def _with_id(like: torch.Stream, stream_id: int) -> Stream:
    return Stream(stream_id=stream_id, device_index=like.device_index, device_type=like.device_type)


def set_stream(stream: torch.Stream | None) -> None:
    if stream is not None:
        torch.accelerator.set_stream(stream)


class StreamContext:
    """Make a stream, and its device, current within a block. None does nothing."""

    def __init__(self, stream: torch.Stream | None) -> None:
        self.stream = stream
        self.outer: list[Stream] = []

    def __enter__(self) -> None:
        if self.stream is not None:
            self.outer += [current_stream(), current_stream(self.stream.device)]
            set_stream(self.stream)

    def __exit__(self, *exception: object) -> None:
        if self.stream is not None:
            set_stream(self.outer.pop())
            set_stream(self.outer.pop())


def stream(stream: torch.Stream | None) -> StreamContext:
    return StreamContext(stream)
