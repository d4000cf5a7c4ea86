"""Lets Accelerate run on several ranks, and with it Transformers' Trainer and TRL.

Accelerate finds the device by itself, but its distributed types are a closed list. The ranks take
the type MULTI_GPU, which selects DDP, FSDP and torch.distributed's collectives, and not CUDA. With
a release that these patches do not fit, `_world.refuse_training_apart` stops the first step.
"""

import argparse
import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from accelerate.utils import (
    DistributedType,
    PrecisionType,
    is_torch_xla_available,
    parse_flag_from_env,
    patch_environment,
)

from _torchtpu_chips import count_gpus
from torchtpu import _aliases, _groups, _ranks
from torchtpu._host import ranks_for_host
from torchtpu._patching import patch
from torchtpu.tpu import devices

_Function = Callable[..., Any]


def adapt_state(_state: ModuleType) -> None:
    _join_the_other_ranks.apply()


def adapt_accelerator(_accelerator: ModuleType) -> None:
    _allow_half_as_on_cuda.apply()


def adapt_checkpoints(_checkpointing: ModuleType) -> None:
    _load_weights_through_the_host.apply()


def adapt_notebooks(_launchers: ModuleType) -> None:
    _launch_from_a_notebook.apply()


def adapt_launcher(launch: ModuleType) -> None:
    _launch_a_rank_for_each_chip.apply(launch)


@patch(
    "accelerate.state:PartialState._prepare_backend",
    "accelerate.state:PartialState.set_device",
    "accelerate.state:PartialState.default_device",
    uses=("accelerate.state:PartialState._cpu",),
    otherwise="Accelerate and Trainer cannot run on several ranks",
)
def _join_the_other_ranks(
    prepare_backend: _Function, set_device: _Function, default_device: property
) -> tuple[object, ...]:
    """A release that has a distributed type for `tpu` keeps it, since only NO is replaced.

    `default_device` stays as it is, and is named only because the others rely on it.
    """

    def is_on_tpu(state: Any) -> bool:
        return not state._cpu and (state.device or state.default_device).type == "tpu"

    def prepare_ours(state: Any, *rest: Any, **named: Any) -> tuple[str | None, Any]:
        backend, kind = prepare_backend(state, *rest, **named)
        is_rank = int(os.environ.get("LOCAL_RANK", -1)) != -1
        if kind == DistributedType.NO and is_rank and is_on_tpu(state):
            return backend or _groups.NAME, DistributedType.MULTI_GPU
        return backend, kind

    def set_ours(state: Any) -> None:
        is_multi = state.distributed_type == DistributedType.MULTI_GPU
        if state.device is None and is_multi and is_on_tpu(state):
            state.device = torch.device("tpu", state.local_process_index % devices.device_count())
            devices.set_device(state.device)
        set_device(state)

    return prepare_ours, set_ours, default_device


@patch(
    "accelerate.accelerator:Accelerator.__init__",
    "accelerate.accelerator:Accelerator.device",
    otherwise="Accelerate refuses fp16 under `torchtpu run`",
)
def _allow_half_as_on_cuda(initialise: _Function, device: property) -> tuple[object, ...]:
    """The constructor refuses fp16 to a device called `tpu`, since Google's has no GradScaler."""
    starting: set[int] = set()

    @functools.wraps(initialise)
    def initialise_as_cuda(accelerator: Any, *rest: Any, **named: Any) -> None:
        starting.add(id(accelerator))
        try:
            initialise(accelerator, *rest, **named)
        finally:
            starting.remove(id(accelerator))

    def device_as_named(accelerator: Any) -> Any:
        found = device.__get__(accelerator)
        is_renamed = _aliases.device_types and id(accelerator) in starting and found.type == "tpu"
        return torch.device("cuda", found.index) if is_renamed else found

    return initialise_as_cuda, property(device_as_named, doc=device.__doc__)


@patch("accelerate.checkpointing:load_model", otherwise="load_state raises on several ranks")
def _load_weights_through_the_host(load_model: _Function) -> _Function:
    """Each rank would ask safetensors to read straight to `tpu`, a device that it refuses."""

    def load(*arguments: Any, device: str = "cpu", **named: Any) -> Any:
        return load_model(*arguments, device="cpu" if device.startswith("tpu") else device, **named)

    return load


@patch(
    "accelerate.commands.launch:_validate_launch_command",
    otherwise="`accelerate launch` needs --multi_gpu and --num_processes to start several ranks",
)
def _launch_a_rank_for_each_chip(validate: _Function, launch: ModuleType) -> _Function:
    """The launcher starts several ranks only if its own process sees several devices.

    A process sees one chip. The flag --tpu asks for torch_xla, and means us where that is absent.
    """

    @functools.wraps(validate)
    def validate_for_tpu(args: argparse.Namespace) -> Any:
        if args.cpu or is_torch_xla_available():
            return validate(args)
        is_configured = args.config_file or Path(launch.default_config_file).is_file()
        if args.num_processes is None and not is_configured:
            args.num_processes = ranks_for_host() * (args.num_machines or 1)
        result = validate(args)
        # A configuration may ask for the CPU, or for a cloud service that has no such setting.
        if not getattr(args, "use_cpu", True) and not args.tpu_use_cluster:
            args.tpu, args.multi_gpu = False, args.multi_gpu or args.num_processes > 1
        return result

    return validate_for_tpu


@patch(
    "accelerate.launchers:notebook_launcher",
    otherwise="notebook_launcher fails once the notebook has used tpu, and on Kaggle",
)
def _launch_from_a_notebook(original: _Function) -> _Function:
    """The launcher forks, or imports torch_xla if the variables of a TPU's host are set."""

    @functools.wraps(original)
    def notebook_launcher(*arguments: Any, **named: Any) -> Any:
        call = inspect.signature(original).bind(*arguments, **named)
        call.apply_defaults()
        given = call.arguments
        has_own_gpus = not _aliases.device_types and count_gpus()
        is_for_others = is_torch_xla_available() or parse_flag_from_env("ACCELERATE_USE_CPU")
        if has_own_gpus or is_for_others or given["num_nodes"] > 1:
            return original(*arguments, **named)
        function, count = given["function"], given["num_processes"] or ranks_for_host()
        precision = PrecisionType(given["mixed_precision"].lower())

        # A rank gets this by value, since this module cannot be imported before Accelerate.
        def without_rank(_rank: int, *args: Any) -> None:
            function(*args)

        with patch_environment(accelerate_mixed_precision=precision.value):
            if count == 1:
                function(*given["args"])
            else:
                _ranks.launch(without_rank, given["args"], count)
        return None

    return notebook_launcher
