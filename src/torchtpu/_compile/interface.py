"""What Dynamo and its fake tensors know about the device."""

from torch._dynamo import device_interface

from torchtpu import tpu


class Interface(device_interface.DeviceInterface):
    device = tpu.device
    Event = tpu.Event
    Stream = tpu.Stream
    stream = staticmethod(tpu.stream)
    current_stream = staticmethod(tpu.current_stream)
    set_stream = staticmethod(tpu.set_stream)
    current_device = staticmethod(tpu.current_device)
    set_device = staticmethod(tpu.set_device)
    device_count = staticmethod(tpu.device_count)
    is_available = staticmethod(tpu.is_available)
    synchronize = staticmethod(tpu.synchronize)
    is_bf16_supported = staticmethod(tpu.is_bf16_supported)

    class Worker:
        current_device = staticmethod(tpu.current_device)
        set_device = staticmethod(tpu.set_device)
        get_device_properties = staticmethod(tpu.get_device_properties)

    @staticmethod
    def get_compute_capability(device: object = None) -> str:
        return ""


def register() -> None:
    """Dynamo has an interface of its own for "tpu", which denies half, float64 and complex."""
    device_interface.init_device_reg()
    device_interface.register_interface_for_device("tpu", Interface)
