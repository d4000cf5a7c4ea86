"""Sets the stage for a script that is being planned. These changes last until the process ends."""

import os
import tempfile
import warnings
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import FakeProcessGroup
from torch.optim.optimizer import register_optimizer_step_post_hook

from torchtpu import _blocks, _groups, _patches
from torchtpu._commands import landlock, overlay
from torchtpu._shim import shim


class EnoughSteps(BaseException):
    """Not an Exception, so that it passes through the script's own handlers."""


def _on_tpu(values: Iterable[object]) -> list[torch.Tensor]:
    # A DTensor holds this rank's part.
    parts = (getattr(value, "_local_tensor", value) for value in values)
    tensors = (part for part in parts if isinstance(part, torch.Tensor))
    return [t for t in tensors if t.device.type == "tpu" and t.layout == torch.strided]


class RoleTracker:
    """Tells Go which tensors are parameters, gradients and optimizer state, and times each step."""

    def __init__(self, steps: int | None) -> None:
        self.steps_left, self.process = steps, os.getpid()
        self.dtypes: set[str] = set()
        self.host_seconds: list[float] = []
        self.step_began: float = torch.ops.torchtpu.script_seconds()
        self.modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        register_optimizer_step_post_hook(self.after_step)
        nn.modules.module.register_module_forward_pre_hook(self.before_forward)
        warnings.filterwarnings(
            "ignore", "Using `torch.compile.module.` when there are global hooks"
        )

    def before_forward(self, module: nn.Module, _inputs: object) -> None:
        # A loader's forked worker inherits this hook, and its transforms are modules too.
        if torch.compiler.is_compiling() or os.getpid() != self.process:
            return
        if module not in self.modules:
            self.modules.update(module.modules())
            self.take(ends_step=False)

    def after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        self.host_seconds.append(torch.ops.torchtpu.script_seconds() - self.step_began)
        self.optimizers.add(optimizer)
        self.take(ends_step=True)
        self.step_began = torch.ops.torchtpu.script_seconds()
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
        return _groups.backend_over(host, [], options)


DRY_LIMITS = (
    "in a dry plan, reads give zeros, and only Python's own file functions seem to write. Other "
    "programs and native libraries are refused, to keep your files as they are. If that is why the "
    "script failed, turn its saving or logging off, or plan it without --dry. It can download "
    "from the Hugging Face Hub, and needs --network to reach anything else."
)


def writable_folders(scratch: Path, downloads: Path) -> list[Path]:
    """Processes share memory and locks through files in /dev/shm."""
    return [scratch, downloads, Path("/dev/shm")]


def _protect_files(scratch: Path) -> None:
    """Leave the script nowhere to write but folders that are discarded."""
    # Native code writes these caches, and a dry run could fill them with zeros.
    for name in ("TMPDIR", "HF_DATASETS_CACHE", "HF_MODULES_CACHE", "HF_XET_CACHE"):
        (scratch / name).mkdir()
        os.environ[name] = str(scratch / name)
    os.environ["TORCH_TPU_CACHE_DIR"], tempfile.tempdir = "off", None
    # `torchtpu plan` has made this cache for the script.
    downloads = Path(os.environ["HF_HUB_CACHE"])
    if landlock.version():
        landlock.allow_writes_only_in(writable_folders(scratch, downloads))
    overlay.install(overlay.Overlay(scratch / "files", [scratch, downloads]))


def go_dry(scratch: Path) -> None:
    """This must come before the runtime starts, so that its threads are bound too."""
    for saver in _patches.SAVERS:
        saver.require()
    _protect_files(scratch)
    _blocks.begin({"dry": True})
    shim().torchtpu_skip_large_cpu_work()
