"""Every change that we make to PyTorch or to a library, each with its reason.

Those that only a framework needs are in `_adapters`, those for CUDA's scripts in `_as_cuda`, and
the larger groups in modules beside this.

A patch names what it replaces. If a name has gone or its parameters have changed, the patch is
skipped, and a warning says what is lost once the device is used. Declaring a patch imports nothing.
"""

import collections
import functools
import os
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from torchtpu import _aliases, _groups, _host, _jagged, _linear_loss
from torchtpu._patches import data_parallel, profiling, sharing, steps
from torchtpu._patching import PATCHES, Patch, patch, rebind

_Function = Callable[..., Any]


def problems() -> list[str]:
    """Say which patches this installation would skip."""
    return [problem for each in PATCHES if (problem := each.problem())]


def targets() -> list[str]:
    return sorted({target for each in PATCHES if each.is_needed() for target in each.targets})


# The patches below are made by `import torch`. Each leaves other devices as they were.


def apply_at_import(compile_graph: _Function) -> None:
    _accumulate_chunked_losses_in_float32.apply()
    _leave_groups_unbound.apply()
    # With none named, PyTorch would refuse CPU tensors, and older releases have DDP look for Gloo.
    choose_group_backend.apply(lambda backend: backend == "undefined")
    _copy_inputs_to_any_index.apply()
    _compile_for_tpu_by_default.apply(compile_graph)
    _print_from_the_host.apply()
    _take_linear_losses_in_blocks.apply()
    _default_to_a_legacy_type.apply()
    data_parallel.apply()
    profiling.apply()
    sharing.apply()
    steps.apply()
    _start_a_rank_for_each_chip.apply_when_imported()
    _pipeline_through_one_group.apply_when_imported()
    _attend_to_jagged_tensors.apply_when_imported()
    _allow_flex_attention_in_transformers.apply_when_imported()


@patch("torch._tensor_str:_tensor_str", otherwise="printing a tensor compiles programs")
def _print_from_the_host(format_values: _Function) -> _Function:
    """PyTorch picks a tensor's number format with a dozen ops, whose sizes depend on its values.

    On the device, each print would compile them anew. PyTorch avoids that for a fixed list of lazy
    devices, and has no way to add to the list.
    """

    def format_on_host(tensor: torch.Tensor, *rest: Any, **named: Any) -> Any:
        return format_values(
            tensor.cpu() if tensor.device.type == "tpu" else tensor, *rest, **named
        )

    return format_on_host


def _is_on_tpu(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == "tpu"


def _uses_tpu(module: torch.fx.GraphModule) -> bool:
    values = tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
    return any(map(_is_on_tpu, values))


@patch("torch:_TorchCompileInductorWrapper.__call__", otherwise='torch.compile needs backend="tpu"')
def _compile_for_tpu_by_default(with_inductor: _Function, backend: _Function) -> _Function:
    """Take from Inductor, which has no code for the device, each graph that uses `tpu`.

    A default backend of our own would import Dynamo at load, and come between it and Inductor.
    """

    def compile_graph(self: Any, module: Any, inputs: Any, **options: Any) -> Any:
        if not _uses_tpu(module):
            return with_inductor(self, module, inputs, **options)
        return backend(module, inputs)

    return compile_graph


@patch("torch:set_default_tensor_type", otherwise="torch.tpu.FloatTensor cannot be the default")
def _default_to_a_legacy_type(set_type: _Function) -> _Function:
    """PyTorch takes only the types of its own devices."""
    is_default = False

    @functools.wraps(set_type)
    def set_default_tensor_type(t: Any, /) -> None:
        nonlocal is_default
        kind = pkgutil.resolve_name(t) if isinstance(t, str) else t
        is_ours = getattr(kind, "__module__", None) == "torch.tpu"
        if is_ours and _aliases.device_types and torch.backends.cuda.is_built():
            # This way it also holds for `torch.Tensor(...)`, and in other threads.
            types = {
                each.__name__: each
                for each in torch._tensor_classes
                if each.__module__ == "torch.cuda"
            }
            kind, is_ours = types[kind.__qualname__], False
        set_type(kind.on_host if is_ours else kind)
        if is_ours or is_default:
            torch.set_default_device("tpu" if is_ours else None)
        is_default = is_ours

    return set_default_tensor_type


@patch("torch.nn.parallel._functions:_streams", otherwise="DDP may refuse a rank's device_ids")
def _copy_inputs_to_any_index(_streams: object) -> dict[int, None]:
    """DDP lists a stream for each device, and a rank's index may be beyond its one device."""
    return collections.defaultdict(type(None))


@patch(
    "torch.distributed.distributed_c10d:_new_process_group_helper",
    otherwise=f'process groups need backend="{_groups.NAME}", and `torchtpu plan` cannot run',
)
def choose_group_backend(make_group: _Function, is_replaced: Callable[[str], bool]) -> _Function:
    """Give our backend to each new process group that asks for one of some others."""

    def make(size: int, rank: int, ranks: object, backend: str, *rest: Any, **named: Any) -> Any:
        if not ranks:
            _groups.note_default(is_asked_for=not is_replaced(backend))
        backend = torch.distributed.Backend(_groups.NAME) if is_replaced(backend) else backend
        return make_group(size, rank, ranks, backend, *rest, **named)

    return make


@patch("torch.distributed:init_process_group", otherwise="a rank's device_id may be refused")
def _leave_groups_unbound(start: _Function) -> _Function:
    """PyTorch would find a rank's index out of range, and bind Gloo's subgroups to `tpu` too."""

    @functools.wraps(start)
    def start_unbound(*args: Any, **options: Any) -> None:
        named = options.get("device_id")
        is_ours = isinstance(named, int) or getattr(named, "type", None) == "tpu"
        if is_ours and torch.accelerator.device_count() == 1:
            del options["device_id"]
        start(*args, **options)

    return start_unbound


@patch(
    "torch.nn:LinearCrossEntropyOptions._resolve_auto_acc_dtype",
    otherwise="linear_cross_entropy may sum in 16 bits",
)
def _accumulate_chunked_losses_in_float32(choose: _Function) -> _Function:
    """Except on the CPU and CUDA, `linear_cross_entropy` would sum its chunks in 16 bits."""

    def choose_as_on_cpu(dtype: torch.dtype, device: torch.device | None) -> Any:
        return choose(dtype, torch.device("cpu") if device and device.type == "tpu" else device)

    return staticmethod(choose_as_on_cpu)


@patch(
    "torch.nn.functional:linear_cross_entropy",
    otherwise="linear_cross_entropy holds the whole logits",
)
def _take_linear_losses_in_blocks(spelt_out: _Function) -> _Function:
    """This loss is a Python function of other ops, so no kernel can stand in for it."""

    @functools.wraps(spelt_out)
    def linear_cross_entropy(input: Any, *rest: Any, **named: Any) -> Any:
        loss = _linear_loss.in_blocks(input, *rest, **named) if _is_on_tpu(input) else None
        return spelt_out(input, *rest, **named) if loss is None else loss

    return linear_cross_entropy


# The patches below are made when something else imports their modules.


@patch(
    "torch.distributed.run:determine_local_world_size",
    otherwise="torchrun needs a number for --nproc-per-node",
)
def _start_a_rank_for_each_chip(count_ranks: _Function) -> _Function:
    """torchrun counts the devices of its own process, and a process sees one chip."""

    def count_chips(asked: str) -> Any:
        return _host.ranks_for_host() if asked in ("tpu", "auto") else count_ranks(asked)

    return count_chips


@patch(
    "torch.distributed.pipelining.stage:_PipelineStageBase.__init__",
    only_with="torch.distributed.config:pipeline_per_edge_p2p",
    otherwise="TorchTitan's pipeline parallelism raises",
)
def _pipeline_through_one_group(make_stage: _Function) -> _Function:
    """A pipeline may ask for a group for each direction between two ranks, as TorchTitan's does.

    With NCCL those groups advance independently. All of ours share the device's queue, where a
    send and a receive are safe from deadlock only in one batch, and so in one group.
    """

    @functools.wraps(make_stage)
    def make(stage: Any, *rest: Any, **named: Any) -> None:
        make_stage(stage, *rest, **named)
        if torch.device(stage.device).type == "tpu":
            stage.p2p_per_edge = False

    return make


@patch(
    "torch.nested._internal.ops:jagged_scaled_dot_product_attention",
    otherwise="attention on jagged tensors raises",
    uses=tuple(
        f"torch.nested._internal.nested_tensor:NestedTensor.{name}"
        for name in ("_ragged_idx", "_maybe_min_seqlen", "_maybe_max_seqlen")
    ),
)
def _attend_to_jagged_tensors(attend: _Function) -> _Function:
    """PyTorch chooses among CUDA's kernels and a composite that takes the tensors apart."""

    def attend_on_tpu(
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        is_served = attn_mask is None and _jagged.is_served(query, key, value)
        if is_served and (enable_gqa or query.size(1) == key.size(1)):
            return _jagged.attend(query, key, value, dropout_p, is_causal, scale)
        return attend(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)

    return attend_on_tpu


@patch(
    "transformers.utils.import_utils:is_torch_flex_attn_available",
    only_with="transformers",
    otherwise="Transformers may refuse flex attention",
)
def _allow_flex_attention_in_transformers(is_available: _Function) -> _Function:
    """Transformers denies flex attention to a process whose accelerator is called `tpu`.

    It does so even for a model on the CPU. Its modules that have taken the name already get the
    new one too.
    """

    def is_torch_flex_attn_available() -> bool:
        return True

    rebind(is_available, is_torch_flex_attn_available, is_available.__name__, "transformers")
    return is_torch_flex_attn_available


# The patch below is made when the runtime starts.


@patch("torch.autograd:_engine_run_backward", otherwise="backward passes take more host time")
def run_backward_on_calling_thread(run_backward: _Function) -> _Function:
    """Autograd hands an accelerator's backward pass to another thread, and sleeps until it ends.

    Our ops are only recorded, under one lock, so that thread gains nothing, and its core's caches
    are cold. PyTorch's switch for this holds for all devices, so it is set around our passes alone.
    """

    @functools.wraps(run_backward)
    def run_here(outputs: Any, *rest: Any, **named: Any) -> Any:
        if not all(map(_is_on_tpu, outputs)):
            return run_backward(outputs, *rest, **named)
        with torch.autograd.set_multithreading_enabled(False):
            return run_backward(outputs, *rest, **named)

    return run_here


# The patches below hold while AOTAutograd works on a graph for this device.


@patch(
    "torch._functorch._aot_autograd.autograd_cache:AOTAutogradCache._get_tmp_dir_for_key",
    "torch._functorch._aot_autograd.autograd_cache:AOTAutogradCache._write_to_local_cache",
    "torch._functorch.config:bundled_autograd_cache",
    "torch._functorch.config:force_non_lazy_backward_lowering",
    otherwise="torch.compile keeps no graphs on disk",
)
def redirect_graph_cache(
    _folder_of: object,
    _store: object,
    _bundles: object,
    _lowers_early: object,
    folder_of: Callable[[str], str],
    store: Callable[[str, bytes], None],
) -> tuple[object, ...]:
    """AOTAutograd's cache has no hook for another store.

    The two settings make it write one entry that holds both passes, once they have been lowered.
    """
    return folder_of, store, True, True


@patch(
    "torch._inductor.codecache:torch_key",
    "torch._inductor.codecache:CacheBase.get_system",
    otherwise="torch.compile starts more slowly",
)
def key_graphs_by_release(_torch_key: object, _get_system: object) -> tuple[object, ...]:
    """Keys would hash all of PyTorch's source and Triton's library, for half of a warm start."""
    return lambda: f"{torch.__version__} {torch.version.git_version}".encode(), dict


# The patches below are made by `torchtpu plan`, around the script that it runs.


@patch(
    "torch.distributed.rendezvous:_rendezvous_handlers",
    otherwise="`torchtpu plan` cannot run, since a script would wait for its other ranks",
)
def meet_no_other_rank(handlers: dict[str, _Function], meet: _Function) -> dict[str, _Function]:
    """PyTorch refuses to register a second handler for a scheme such as env://."""
    return dict.fromkeys(handlers, meet)


def _skip_save(saver: str, _state: object = None, file: Any = None, *_: Any, **named: Any) -> None:
    """Leave an empty file or folder, which the script may go on to rename or to remove."""
    print(f"torchtpu: {saver} is skipped, since a dry plan has no values", file=sys.stderr)
    if isinstance(file := named.get("f", named.get("filename", file)), str | os.PathLike):
        Path(file).write_bytes(b"")
    if isinstance(folder := named.get("checkpoint_id"), str | os.PathLike):
        Path(folder).mkdir(parents=True, exist_ok=True)


def _saving_nothing(target: str, only_with: str | None = None) -> Patch:
    """A dry plan would save zeros, as large as the model, and perhaps to another machine."""
    otherwise = "`torchtpu plan --dry` cannot run, since it might overwrite your checkpoints"
    skip = functools.partial(_skip_save, target.replace(":", "."))
    return patch(target, otherwise=otherwise, only_with=only_with)(lambda _save: skip)


SAVERS = [
    _saving_nothing("torch:save"),
    _saving_nothing("torch.distributed.checkpoint:save"),
    # Asynchronous saves go through this one.
    _saving_nothing("torch.distributed.checkpoint.state_dict_saver:save"),
    _saving_nothing("safetensors.torch:save_file", only_with="safetensors"),
]
