"""The ways to run a workload: ours, and the rivals'."""

import importlib
import importlib.util
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass

import torch

from benchmarks.workloads import Decoding, Workload

EAGER, COMPILED, CAPTURED = "tpu", "tpu, compiled", "tpu, captured"
TWIN, INDUCTOR, LLAMA_CPP = "JAX", "Inductor", "llama.cpp"
UNQUANTISED, AS_CUDA = "tpu, compiled, float32", "torchtpu run"
# Each has a cache of so many tokens. The first is as large as that of Transformers' server.
VLLM = {"vLLM on tpu": 4096, "vLLM on tpu, tenfold cache": 40960}
# The rivals of each backend. One process at a time may hold a TPU, so no twin can run beside us.
RIVALS = {
    "cpu": [TWIN, "cpu", INDUCTOR, LLAMA_CPP],
    "cuda": [TWIN, "cuda", INDUCTOR],
    "tpu": ["cpu"],
}

# glibc returns large blocks to the kernel, so each step faults its temporaries in anew. Huge pages
# make that cheap. Keeping the blocks does as well, but would raise the peak that we are held to.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}

# It does the untimed part of a round, and returns the timed part.
Preparer = Callable[[], Callable[[], object]]


@dataclass(frozen=True)
class Contender:
    name: str
    # PyTorch's device. A twin has none, nor has llama.cpp.
    device: str = ""

    @property
    def is_ours(self) -> bool:
        return self.device == "tpu"

    @property
    def environment(self) -> dict[str, str]:
        """The variables that its process starts with. Ours are tuned by none."""
        if self.name == AS_CUDA:
            return {"TORCH_TPU_AS_CUDA": "1"}
        return HUGE_PAGES if self.name in (TWIN, INDUCTOR, LLAMA_CPP) else {}

    def start_up(self) -> None:
        """Import what is needed, and start the runtime. Nothing is compiled."""
        if self.name == TWIN:
            importlib.import_module("jax").device_put(0).block_until_ready()
            return
        if self.name in VLLM:
            return
        if self.name == LLAMA_CPP:
            importlib.import_module("benchmarks.llama_cpp_rival")
            return
        # torch.compile imports these at its first call.
        if self.name in (COMPILED, UNQUANTISED, INDUCTOR):
            importlib.import_module("torch._inductor.compile_fx")
        if self.name in (COMPILED, UNQUANTISED):
            importlib.import_module("torchtpu._compile")
        torch.zeros(1).to(self.device).cpu()

    def set_up(self, workload: Workload) -> Preparer:
        """Build a workload's model, and put it on the device."""
        if self.name == TWIN:
            run = importlib.import_module(f"benchmarks.twins.{workload.twin}").twin(workload)
            if isinstance(workload, Decoding):
                return run
        elif self.name == LLAMA_CPP:
            run = importlib.import_module("benchmarks.llama_cpp_rival").start(workload.in_float32)
        elif self.name in VLLM:
            run = workload.start_with_vllm(VLLM[self.name])
        elif self.name == INDUCTOR:
            run = workload.start_with_inductor(self.device)
        elif self.name == CAPTURED:
            run = workload.start_captured()
        elif self.name == COMPILED:
            run = workload.start(self.device, torch.compile)
        elif self.name == UNQUANTISED:
            run = workload.in_float32.start(self.device, torch.compile)
        else:
            run = workload.start(self.device)
        return lambda: run

    def wait(self) -> None:
        """Wait for work that a round's result does not depend on, such as the optimizer's."""
        if self.device:
            torch.get_device_module(self.device).synchronize()


def lacking(rival: str) -> str | None:
    """Return what a rival needs and this machine does not have."""
    if rival == TWIN and not importlib.util.find_spec("jax"):
        return "the package jax"
    if rival == LLAMA_CPP and not all(map(importlib.util.find_spec, ("llama_cpp", "gguf"))):
        return "the packages llama-cpp-python and gguf"
    if rival == INDUCTOR and not shutil.which(os.environ.get("CXX", "g++")):
        return "a C++ compiler"
    return None


def contenders_for(workload: Workload, rivals: list[str], platform: str) -> list[Contender]:
    """Return those of ours and of the rivals that can run a workload. Eager `tpu` is the first."""
    ours = [EAGER, *[COMPILED] * workload.is_also_compiled, *[CAPTURED] * workload.is_also_captured]
    ours += [UNQUANTISED] * bool(workload.in_float32)
    devices = {TWIN: "", LLAMA_CPP: "", INDUCTOR: platform}
    takes_part = {
        TWIN: bool(workload.twin),
        INDUCTOR: workload.meets_inductor,
        LLAMA_CPP: bool(workload.in_float32),
    }
    return [Contender(name, "tpu") for name in ours] + [
        Contender(name, devices.get(name, name)) for name in rivals if takes_part.get(name, True)
    ]
