"""Every change that we make to PyTorch itself. Each leaves other devices as they were."""

from collections.abc import Callable

import torch


def _print_from_the_host() -> None:
    """PyTorch picks a tensor's number format with a dozen ops, whose sizes depend on its values.

    On the device, each print would compile them anew. PyTorch avoids that for a fixed list of lazy
    devices, and has no way to add to the list.
    """
    format_values: Callable[[torch.Tensor, int], str] = torch._tensor_str._tensor_str

    def format_on_host(tensor: torch.Tensor, indent: int) -> str:
        return format_values(tensor.cpu() if tensor.device.type == "tpu" else tensor, indent)

    torch._tensor_str._tensor_str = format_on_host


def apply() -> None:
    _print_from_the_host()
