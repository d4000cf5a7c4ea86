"""Keeps AOTAutograd's work in our cache, where it has a checksum and counts towards the limit."""

import base64
import contextlib
import functools
import hashlib
import pickle
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch.compiler.config
from torch._inductor.output_code import OutputCode
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx import GraphModule

from torchtpu import _patches
from torchtpu._compile.graph import Graph, from_fx
from torchtpu._compile.runner import Runner
from torchtpu._runtime import command, describe
from torchtpu._shim import NATIVE

# The namespaces of PyTorch's own ops and of ours, which change only with a release.
_KNOWN_OPS = re.compile(r"(aten|prims|torchtpu|torch_attn|torch_nn|_dtensor|_?c10d\w*)\.")


class CompiledGraph(OutputCode):
    def __init__(self, module: GraphModule, _example_inputs: Sequence[Any]) -> None:
        self.graph: Graph = from_fx(module)
        self.runner: Runner | None = None
        # AOTAutograd then passes one list. Its wrappers copy only the instance's attributes.
        self._boxed_call = True

    def __call__(self, inputs: Any) -> Any:
        self.runner = self.runner or Runner(self.graph)
        return self.runner(inputs)

    def prepare_for_serialization(self) -> None:
        self.runner = None

    def post_compile(self, *_: Any) -> None:
        """A loaded graph is ready as it is."""


@functools.cache
def _code() -> str:
    """Any of this package's code may run while a graph is captured, the shim's too."""
    sources = sorted(set(NATIVE.parent.rglob("*.py")) - set(NATIVE.rglob("*.py")))
    sources += sorted((NATIVE / "csrc").iterdir())
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


def _state() -> str:
    """Describe the process, as far as AOTAutograd's key does not. No setting is picked by name."""
    guarded = torch._C._dynamo.guards.GlobalStateGuard().__getstate__()
    # Dynamo has no guard for the choice among the kernels of attention.
    getters = sorted(name for name in vars(torch._C) if name.startswith("_get_") and "sdp" in name)
    attention = [getattr(torch._C, name)() for name in getters]
    kernels = sorted(key for key in torch.library._impls if re.match("aten/.*PrivateUse1", key))
    return repr([guarded, attention, kernels])


def _has_users_op(module: GraphModule) -> bool:
    """Its results and its gradient are defined by Python code, which no key can cover."""
    graphs = (each.graph for each in module.modules() if isinstance(each, GraphModule))
    ops = (node.target for graph in graphs for node in graph.nodes)
    return any(
        isinstance(op, OpOverload | OpOverloadPacket) and not _KNOWN_OPS.match(str(op))
        for op in ops
    )


def _is_stale(stored: bytes, fresh: bytes) -> bool:
    """Compare the graphs of two entries. One with other guards was no hit, and may well differ."""
    entries = [pickle.loads(content) for content in (stored, fresh)]
    graphs = [
        repr([part.result.graph for part in (entry.compiled_fw, entry.compiled_bw) if part])
        for entry in entries
    ]
    return entries[0].guards_expr == entries[1].guards_expr and graphs[0] != graphs[1]


@contextlib.contextmanager
def caching_on_disk(module: GraphModule) -> Iterator[None]:
    """AOTAutograd forms keys and checks guards. It reads from a folder, so it is given one."""
    prefix = _code() + _state()
    # To be verified, a stored entry is hidden from AOTAutograd, which then builds it again.
    hidden: dict[str, bytes] = {}
    built: dict[str, bytes] = {}
    with contextlib.ExitStack() as stack:

        def folder_of(key: str) -> str:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            content = base64.b64decode(command("load_graph", key=prefix + key) or "")
            if content and describe()["verifies"]:
                hidden[key] = content
            elif content:
                Path(folder, "entry").write_bytes(content)
            return folder

        def store(key: str, content: bytes) -> None:
            built[key] = content
            command("store_graph", key=prefix + key, payload=base64.b64encode(content).decode())

        is_redirected = stack.enter_context(_patches.redirect_graph_cache.applied(folder_of, store))
        if not is_redirected or _has_users_op(module):
            # AOTAutograd's own cache could give a wrong graph, since its keys lack our settings.
            settings: Any = torch.compiler.config
            stack.enter_context(settings.patch(force_disable_caches=True))
        stack.enter_context(_patches.key_graphs_by_release.applied())
        yield
    if any(_is_stale(hidden[key], built[key]) for key in hidden.keys() & built.keys()):
        raise RuntimeError(
            "internal error in torchtpu, please report it: TORCH_TPU_VERIFY found that "
            "the cached graph on disk is not what this call needs"
        )
