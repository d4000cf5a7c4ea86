"""Loaders that put their batches on the device, and end a step before each."""

from collections.abc import Iterator, Sequence
from typing import Any

from torchtpu.tpu.devices import Device

from ..core import xla_model
from . import spmd


class MpDeviceLoader:
    """An upload waits for no work on the device, so no thread has to run ahead."""

    def __init__(self, loader: Any, device: Device, **options: Any) -> None:
        if options.get("input_sharding") is not None:
            spmd.refuse("input_sharding")
        self._loader, self._device = loader, device

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        for batch in self._loader:
            yield xla_model.send_cpu_data_to_device(batch, self._device)
            xla_model.mark_step()


class ParallelLoader:
    def __init__(self, cpu_loader: Any, devices: Sequence[Device], **options: Any) -> None:
        if len(devices) != 1:
            raise ValueError("on tpu a rank has one device: start the ranks with torch_xla.launch")
        self._loader = MpDeviceLoader(cpu_loader, devices[0], **options)

    def per_device_loader(self, device: Device) -> MpDeviceLoader:
        return self._loader
