"""Tells PyTorch about the device. This starts neither Go nor a plugin."""

import importlib.metadata
import importlib.util
import sys
import types
import warnings
from typing import Any

import torch
import wrapt
from torch.utils import backend_registration

from _torchtpu_chips import count_gpus
from torchtpu import (
    _adapters,
    _aliases,
    _attention,
    _decompositions,
    _flex,
    _flops,
    _groups,
    _host,
    _linear_loss,
    _patches,
    _runtime,
    _shim,
    _sites,
    _steps,
    tpu,
)
from torchtpu._libraries import lasting_library
from torchtpu._shim_build import ShimError
from torchtpu.tpu.devices import index_of

_MODULES = ("amp", "compiler", "distributed", "nvtx", "ops", "pallas", "profiler")


def _register_callbacks() -> None:
    """Register the Python that the shim calls, none of it on the path of an op seen before."""
    callbacks = lasting_library("torchtpu", "FRAGMENT")
    # The interpreter runs pending signal handlers whenever it enters a function.
    for schema, callback in [
        ("start() -> ()", _runtime.start),
        ("run_signal_handlers() -> ()", lambda: None),
        ("call_site() -> int", _sites.call_site),
        ("largest_tensors(int device) -> str", _largest_tensors),
        ("undo(int first_step, bool has_gradients) -> ()", _steps.undo),
    ]:
        callbacks.impl(callbacks.define(schema), callback, "CompositeExplicitAutograd")
    tracer = lasting_library("_", "IMPL")
    tracer.fallback(_decompositions.trace, "PrivateUse3")


def _largest_tensors(device: int) -> str:
    lines = [f"{file}:{line}" for file, line in _sites.lines]
    return str(_runtime.command("largest_tensors", device=device, lines=lines))


def _restore_storage(storage: Any, location: str) -> Any:
    """A script that was renamed from CUDA still has the checkpoints that it saved there."""
    kind, colon, index = _aliases.renamed(location).partition(":")
    if kind != "tpu" and not (kind == "cuda" and _runtime.is_started() and not count_gpus()):
        return None
    return storage.to(device=torch.device("tpu", index_of(f"tpu{colon}{index}")))


def _name_as_cuda_is_named() -> None:
    """Replacing "cuda" in a script also renames its flags, which are the ones that we heed."""
    flags = types.ModuleType("torch.backends.tpu")
    vars(flags).update(
        vars(torch.backends.cuda), __name__=flags.__name__, is_built=tpu.is_available
    )
    vars(torch.backends)["tpu"] = sys.modules[flags.__name__] = flags
    vars(torch.version)["tpu"] = importlib.metadata.version("torchtpu-go")


def _compile_graph(module: torch.fx.GraphModule, inputs: Any) -> Any:
    # The backend imports Dynamo, which would slow every `import torch` down.
    from torchtpu._compile import backend

    return backend(module, inputs)


def register() -> None:
    holder = torch._C._get_privateuse1_backend_name()
    # Google's package would make `import torch` fail if it found the slot taken.
    if importlib.util.find_spec("torch_tpu") is not None:
        holder = "Google's torch-tpu"
    if holder != "privateuseone":
        warnings.warn(
            f"torchtpu is not registered: PyTorch has one slot for such a backend, and "
            f"{holder} takes it too. Uninstall one of the two.",
            stacklevel=2,
        )
        return
    torch.utils.rename_privateuse1_backend("tpu")
    torch._register_device_module("tpu", tpu)
    backend_registration.generate_methods_for_privateuse1_backend(for_storage=True)
    shim = _shim.load()
    if isinstance(shim, ShimError):
        if _aliases.is_asked_for():
            raise shim
        # Autograd consults the accelerator's hooks even for CPU tensors.
        torch._C._acc.register_python_privateuseone_hook(
            backend_registration._DummyPrivateUse1Hook()
        )
        torch._C._acc.register_python_privateuseone_device_guard(
            backend_registration._DummyDeviceGuard()
        )
        return
    shim.torchtpu_register_device(_host.most_devices())
    shim.torchtpu_register_rules((_shim.NATIVE / "rules.txt").read_bytes())
    _register_callbacks()
    _groups.register()
    tpu.ops.register()
    tpu.pallas.register()
    _attention.register()
    _linear_loss.register()
    wrapt.register_post_import_hook(_flex.register, "torch._higher_order_ops.flex_attention")
    wrapt.register_post_import_hook(_flops.register, "torch.utils.flop_counter")
    _patches.apply_at_import(_compile_graph)
    _adapters.register()
    _runtime.when_started(_patches.run_backward_on_calling_thread.apply)
    # Ahead of PyTorch's own, which refuses the index by which a rank names its device.
    torch.serialization.register_package(19, lambda _: None, _restore_storage)
    for name in _MODULES:
        sys.modules[f"torch.tpu.{name}"] = getattr(tpu, name)
    sys.modules["torch_tpu"] = sys.modules["torchtpu"]
    _name_as_cuda_is_named()
    if _aliases.is_asked_for():
        tpu.as_cuda()
