"""The `torch.compile` backend "tpu". Importing this imports Dynamo."""

from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule

from torchtpu._compile import interface
from torchtpu._compile.stored import CompiledGraph, caching_on_disk

# They choose among Inductor's kernels and its use of CUDA graphs, and Inductor is not used here.
_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")

interface.register()


def backend(
    module: GraphModule, example_inputs: Sequence[Any], mode: str = "default", **_options: Any
) -> Callable[..., Any]:
    if mode not in _MODES:
        raise RuntimeError(f"mode={mode!r} is not understood: use one of {', '.join(_MODES)}")
    capture = aot_autograd(
        fw_compiler=SerializableAOTDispatchCompiler(CompiledGraph, CompiledGraph),
        bw_compiler=SerializableAOTDispatchCompiler(CompiledGraph, CompiledGraph),
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )
    with caching_on_disk(module):
        return capture(module, example_inputs)
