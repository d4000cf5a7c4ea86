"""What the Go core is told about the machine and the installed packages."""

import importlib.metadata
import importlib.util
import os
from pathlib import Path

from _torchtpu_autoload import count_gpus, count_tpus
from torchtpu._shim import cache_home

# Each plugin's top-level package, and its library in there. Importing one may import JAX.
_PLUGINS = {
    "cpu": ("xla_plugins", "xla_cpu_pjrt/xla_cpu_pjrt.so"),
    "tpu": ("libtpu", "libtpu.so"),
    "cuda": ("jax_plugins", "xla_cuda*/xla_cuda_plugin.so"),
}
# Those that JAX loads before the CUDA plugin, each after those that it needs.
_CUDA_LIBRARIES = """
    cudart nvrtc cublasLt cublas nccl cupti cusparse cusolver cufft nvshmem_host cudnn
""".split()  # noqa: SIM905


def _files(package: str, pattern: str) -> list[str]:
    spec = importlib.util.find_spec(package)
    folders = (spec and spec.submodule_search_locations) or []
    return [str(file) for folder in folders for file in sorted(Path(folder).glob(pattern))]


def describe_host() -> dict[str, object]:
    has_gpu = count_gpus() > 0
    return {
        "environment": dict(os.environ),
        "plugins": {name: file for name, place in _PLUGINS.items() for file in _files(*place)},
        "cuda_libraries": [
            file
            for name in _CUDA_LIBRARIES * has_gpu
            for file in _files("nvidia", f"*/lib/lib{name}.so.*")
        ],
        "has_tpu": count_tpus() > 0,
        "has_gpu": has_gpu,
        "version": importlib.metadata.version("torchtpu-go"),
        "default_cache": str(cache_home() / "programs"),
    }
