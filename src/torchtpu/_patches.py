"""Every change that we make to PyTorch itself. Each leaves other devices as they were."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from torchtpu import _groups, _timeline


def _print_from_the_host() -> None:
    """PyTorch picks a tensor's number format with a dozen ops, whose sizes depend on its values.

    On the device, each print would compile them anew. PyTorch avoids that for a fixed list of lazy
    devices, and has no way to add to the list.
    """
    format_values: Callable[[torch.Tensor, int], str] = torch._tensor_str._tensor_str

    def format_on_host(tensor: torch.Tensor, indent: int) -> str:
        return format_values(tensor.cpu() if tensor.device.type == "tpu" else tensor, indent)

    torch._tensor_str._tensor_str = format_on_host


def _uses_tpu(module: torch.fx.GraphModule) -> bool:
    values = tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
    return any(isinstance(value, torch.Tensor) and value.device.type == "tpu" for value in values)


def _compile_for_tpu_by_default(backend: Callable[..., Any]) -> None:
    """Take from Inductor, which has no code for the device, each graph that uses `tpu`.

    A default backend of our own would import Dynamo at load, and come between it and Inductor.
    """
    wrapper: Any = torch._TorchCompileInductorWrapper
    with_inductor = wrapper.__call__

    def compile_graph(self: Any, module: Any, inputs: Any, **options: Any) -> Any:
        if not _uses_tpu(module):
            return with_inductor(self, module, inputs, **options)
        return backend(module, inputs)

    wrapper.__call__ = compile_graph


def _profile_the_runtime() -> None:
    """The profiler has no hook, short of a Kineto plugin, at which a device can add its work."""
    profile: Any = torch.autograd.profiler.profile
    start, stop = profile._start_trace, profile.__exit__

    def start_with_tpu(self: Any) -> None:
        _timeline.begin()
        start(self)

    def stop_with_tpu(self: Any, *exception: object) -> Any:
        if self.enabled:
            _timeline.end()
        return stop(self, *exception)

    profile._start_trace, profile.__exit__ = start_with_tpu, stop_with_tpu


def _copy_inputs_to_any_index() -> None:
    """DDP lists a stream for each device, and a rank's index may be beyond its one device."""
    functions: Any = torch.nn.parallel._functions
    functions._streams = collections.defaultdict(type(None))


def choose_group_backend(is_replaced: Callable[[str], bool]) -> None:
    """Give our backend to each new process group that asks for one of some others."""
    c10d: Any = torch.distributed.distributed_c10d
    make_group = c10d._new_process_group_helper

    def make(size: int, rank: int, ranks: object, backend: str, *rest: Any, **named: Any) -> Any:
        backend = c10d.Backend(_groups.NAME) if is_replaced(backend) else backend
        return make_group(size, rank, ranks, backend, *rest, **named)

    c10d._new_process_group_helper = make


def _leave_groups_unbound() -> None:
    """PyTorch would find a rank's index out of range, and bind Gloo's subgroups to `tpu` too."""
    start = torch.distributed.init_process_group

    @functools.wraps(start)
    def start_unbound(*args: Any, **options: Any) -> None:
        named = options.get("device_id")
        is_ours = isinstance(named, int) or getattr(named, "type", None) == "tpu"
        if is_ours and torch.accelerator.device_count() == 1:
            del options["device_id"]
        start(*args, **options)

    torch.distributed.init_process_group = start_unbound


def _accumulate_chunked_losses_in_float32() -> None:
    """Except on the CPU and CUDA, `linear_cross_entropy` would sum its chunks in 16 bits."""
    options: Any = getattr(torch.nn, "LinearCrossEntropyOptions", None)
    choose = getattr(options, "_resolve_auto_acc_dtype", None)
    if choose is None:  # Older releases have no such loss.
        return

    def choose_as_on_cpu(dtype: torch.dtype, device: torch.device | None) -> Any:
        return choose(dtype, torch.device("cpu") if device and device.type == "tpu" else device)

    options._resolve_auto_acc_dtype = staticmethod(choose_as_on_cpu)


def apply(backend: Callable[..., Any]) -> None:
    _accumulate_chunked_losses_in_float32()
    _leave_groups_unbound()
    # With none named, PyTorch would refuse CPU tensors, and older releases have DDP look for Gloo.
    choose_group_backend(lambda backend: backend == "undefined")
    _copy_inputs_to_any_index()
    _profile_the_runtime()
    _compile_for_tpu_by_default(backend)
    _print_from_the_host()
