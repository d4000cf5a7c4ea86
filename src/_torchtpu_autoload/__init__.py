"""The entry points that `import torch` and vLLM call.

They lie outside the package, because importing the package registers the device unconditionally.
"""

import importlib.util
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


def vllm_platform() -> str | None:
    """Tell vLLM of our platform, if the device is registered and Google's plugin is absent."""
    import torch

    is_ours = hasattr(torch, "tpu") and torch.tpu.__name__ == "torchtpu.tpu"
    stands_back = not is_ours or importlib.util.find_spec("tpu_inference")
    return None if stands_back else "torchtpu._vllm.platform.TPUPlatform"
