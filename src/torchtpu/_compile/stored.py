"""Keeps AOTAutograd's work in our cache, where it has a checksum and counts towards the limit."""

import base64
import contextlib
import functools
import hashlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch._functorch.config
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._inductor import codecache
from torch._inductor.output_code import OutputCode
from torch.fx import GraphModule

from torchtpu._compile.graph import Graph, from_fx
from torchtpu._compile.plan import Plan
from torchtpu._runtime import command


class CompiledGraph(OutputCode):
    def __init__(self, module: GraphModule, _example_inputs: Sequence[Any]) -> None:
        self.graph: Graph = from_fx(module)
        self.plan: Plan | None = None
        # AOTAutograd then passes one list. Its wrappers copy only the instance's attributes.
        self._boxed_call = True

    def __call__(self, inputs: Any) -> Any:
        self.plan = self.plan or Plan(self.graph)
        return self.plan(inputs)

    def prepare_for_serialization(self) -> None:
        self.plan = None

    def post_compile(self, *_: Any) -> None:
        """A loaded graph is ready as it is."""


@functools.cache
def _format() -> str:
    """What is stored depends on this package's code."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


def _store(key: str, content: bytes) -> None:
    command("store_graph", key=_format() + key, payload=base64.b64encode(content).decode())


@contextlib.contextmanager
def caching_on_disk() -> Iterator[None]:
    """AOTAutograd forms keys and checks guards. It reads from a folder, so it is given one."""
    with contextlib.ExitStack() as stack:

        def folder_of(key: str) -> str:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            if payload := command("load_graph", key=_format() + key):
                Path(folder, "entry").write_bytes(base64.b64decode(payload))
            return folder

        # An entry is written once both passes have been lowered.
        settings = {"bundled_autograd_cache": True, "force_non_lazy_backward_lowering": True}
        stack.enter_context(torch._functorch.config.patch(settings))
        stack.enter_context(
            mock.patch.multiple(
                AOTAutogradCache, _get_tmp_dir_for_key=folder_of, _write_to_local_cache=_store
            )
        )
        # Keys would hash all of PyTorch's source and Triton's library, for half of a warm start.
        build = f"{torch.__version__} {torch.version.git_version}".encode()
        stack.enter_context(mock.patch.object(codecache, "torch_key", return_value=build))
        stack.enter_context(mock.patch.object(codecache.CacheBase, "get_system", dict))
        yield
