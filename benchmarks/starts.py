"""How long the first GPT step takes with an empty cache on disk, and with a full one."""

import importlib
import os
import time

import torch

from benchmarks.workloads import SMALL_GPT, unwrapped


def first_step(folder: str, is_compiled: bool) -> tuple[float, int, float]:
    """Return the seconds from the end of the imports, the count of compiles, and the loss."""
    os.environ["TORCH_TPU_CACHE_DIR"] = folder
    if is_compiled:
        # torch.compile imports these at its first call.
        importlib.import_module("torch._inductor.compile_fx")
        importlib.import_module("torchtpu._compile")
    started = time.perf_counter()
    loss = SMALL_GPT.start("tpu", torch.compile if is_compiled else unwrapped)()
    torch.tpu.synchronize()
    return time.perf_counter() - started, torch.tpu.stats()["compiles"], loss.item()
