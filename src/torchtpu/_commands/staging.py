"""Sets the stage for a script that is being planned. These changes last until the process ends."""

import os
import warnings
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import FakeProcessGroup
from torch.optim.optimizer import register_optimizer_step_post_hook

from torchtpu import _groups, _patches
from torchtpu._runtime import command
from torchtpu._shim import shim


class EnoughSteps(BaseException):
    """Not an Exception, so that it passes through the script's own handlers."""


def _on_tpu(values: Iterable[object]) -> list[torch.Tensor]:
    # A DTensor holds this rank's part.
    parts = (getattr(value, "_local_tensor", value) for value in values)
    tensors = (part for part in parts if isinstance(part, torch.Tensor))
    return [t for t in tensors if t.device.type == "tpu" and t.layout == torch.strided]


class RoleTracker:
    """Tells Go which tensors are parameters, gradients and optimizer state."""

    def __init__(self, steps: int | None) -> None:
        self.steps_left = steps
        self.dtypes: set[str] = set()
        self.modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        # The runtime's own hook, which ends the step's programs, must come first.
        torch.get_device_module("tpu").init()
        register_optimizer_step_post_hook(self.after_step)
        nn.modules.module.register_module_forward_pre_hook(self.before_forward)
        warnings.filterwarnings(
            "ignore", "Using `torch.compile.module.` when there are global hooks"
        )

    def before_forward(self, module: nn.Module, _inputs: object) -> None:
        if not torch.compiler.is_compiling() and module not in self.modules:
            self.modules.update(module.modules())
            self.take(ends_step=False)

    def after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        self.optimizers.add(optimizer)
        self.take(ends_step=True)
        if self.steps_left is not None:
            self.steps_left -= 1
            if self.steps_left <= 0:
                raise EnoughSteps

    def take(self, ends_step: bool) -> None:
        found = [p for module in self.modules for p in module.parameters(recurse=False)]
        found += [p for o in self.optimizers for group in o.param_groups for p in group["params"]]
        state = [v for o in self.optimizers for each in o.state.values() for v in each.values()]
        parameters, gradients = _on_tpu(found), _on_tpu(p.grad for p in found if p.is_leaf)
        if ends_step or not self.optimizers:
            self.dtypes = {str(p.dtype).removeprefix("torch.") for p in parameters}
        with torch.no_grad():
            torch.ops.torchtpu.note_roles(ends_step, parameters, gradients, _on_tpu(state))


class SimulatedJob:
    """Makes the process rank 0 of a job whose other ranks do not exist."""

    def __init__(self, size: int) -> None:
        self.size, self.is_joined = size, False
        os.environ.update(
            RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size)
        )
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
        _patches.meet_no_other_rank.require(self.meet)
        _groups.register(self.create)
        # A Gloo group would wait for the other ranks.
        _patches.choose_group_backend.require(lambda _: True)

    def meet(self, _url: str, **_: object) -> Iterator[tuple[dist.Store, int, int]]:
        self.is_joined = True
        yield dist.HashStore(), 0, self.size

    def create(self, options: Any, _backend_options: object) -> Any:
        host = FakeProcessGroup._create_internal(options.group_rank, options.group_size)
        return _groups.backend_over(host, None, options)


def go_dry() -> None:
    for saver in _patches.SAVERS:
        saver.require()
    command("swap_dry", dry=True)
    shim().torchtpu_skip_large_cpu_work()
