"""The entry point that `import torch` calls.

It lies outside the package, because importing the package registers the device unconditionally.
"""

import os
import sys

from _torchtpu_chips import count_gpus, find_tpus


def autoload() -> None:
    """Register `tpu`, unless that would take PyTorch's one accelerator slot from a GPU unasked."""
    as_cuda = os.environ.get("TORCH_TPU_AS_CUDA", "").strip().lower() not in ("", "0", "false")
    asked = as_cuda or os.environ.get("TORCH_TPU_BACKEND", "").strip()
    # If the package is what is importing torch, it registers the device once that returns.
    if "torchtpu" not in sys.modules and (asked or find_tpus() or not count_gpus()):
        import torchtpu  # noqa: F401
