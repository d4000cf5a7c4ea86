"""What the Go core is told about the machine and the installed packages.

The device counts are worked out here and not in Go, since they are needed before Go may start.
"""

import importlib.metadata
import importlib.util
import os
import sys
from pathlib import Path

import torch

from _torchtpu_chips import count_gpus, find_tpus, tpus_on_bus
from torchtpu._messages import Host
from torchtpu._shim import cache_home

# Each plugin's top-level package, and its library in there. Importing one may import JAX.
_PLUGINS = {
    "cpu": ("xla_plugins", "xla_cpu_pjrt/xla_cpu_pjrt.so"),
    "tpu": ("libtpu", "libtpu.so"),
    "cuda": ("jax_plugins", "xla_cuda*/xla_cuda_plugin.so"),
}


def _folders(package: str) -> list[str]:
    spec = importlib.util.find_spec(package)
    return list((spec and spec.submodule_search_locations) or [])


def _files(package: str, pattern: str) -> list[str]:
    return [str(file) for top in _folders(package) for file in sorted(Path(top).glob(pattern))]


def _onednn() -> str:
    """Its wheel has no package, and puts the library in the environment's own `lib` folder."""
    for wheel in importlib.metadata.distributions(name="onednn-cpu-gomp"):
        for file in wheel.files or ():
            if file.name == "libdnnl.so.3":
                return str(file.locate())
    return ""


def _wheels() -> dict[str, str]:
    """Their folders' names say it all, and to read each one's metadata would slow every start."""
    sites = {
        Path(folder).parent for package in ("libtpu", "nvidia") for folder in _folders(package)
    }
    records = (each.stem for site in sites for each in site.glob("*-*.dist-info"))
    return dict(each.split("-", 1) for each in records if each.startswith(("libtpu-", "nvidia_")))


def _jax_exporter() -> list[str]:
    """The process is to find the packages that this one finds."""
    script = "import sys; sys.path[:] = sys.argv[1:]; import _torchtpu_jax.server as s; s.serve()"
    return [sys.executable, "-c", script, *map(str, sys.path)] if _folders("jax") else []


def _virtual_devices() -> int:
    """Go refuses a bad value, when it starts."""
    text = os.environ.get("TORCH_TPU_CPU_DEVICES", "").strip()
    return int(text) if text.isdecimal() else 1


def most_devices() -> int:
    """Bound the device count without starting the runtime."""
    return min(max(1, len(tpus_on_bus()), count_gpus(), _virtual_devices()), 64)


def foresee_backend() -> tuple[str, int]:
    """Return the backend that would start, and how many of its devices the host offers."""
    backend = os.environ.get("TORCH_TPU_BACKEND", "").strip().lower() or "auto"
    chips, gpus = len(find_tpus()), count_gpus() * bool(_files(*_PLUGINS["cuda"]))
    if backend == "cpu" or not chips + gpus:
        return "cpu", _virtual_devices()
    if backend == "cuda" or not chips:
        return "cuda", gpus
    visible = os.environ.get("TPU_VISIBLE_CHIPS")
    return "tpu", len(visible.split(",")) if visible else chips


def expected_devices() -> int:
    """Foresee the device count without Go. A launcher must not take its ranks' chips."""
    backend, count = foresee_backend()
    is_rank = "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    takes_all = os.environ.get("TORCH_TPU_CHIPS", "").strip().lower() == "all"
    takes_one = (backend != "cpu" and is_rank) or (backend == "tpu" and not takes_all)
    return 1 if takes_one else count


def ranks_for_host() -> int:
    """Return how many ranks a launcher should start, for each device of the host to have one."""
    return foresee_backend()[1]


def describe_host() -> Host:
    return {
        "environment": dict(os.environ),
        "plugins": {name: file for name, place in _PLUGINS.items() for file in _files(*place)},
        "nvidia_folders": _folders("nvidia"),
        "wheels": _wheels(),
        "onednn": _onednn(),
        "lapack": str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"),
        "threads": torch.get_num_threads(),
        "jax_exporter": _jax_exporter(),
        "tpus": find_tpus(),
        "closed_tpus": len(tpus_on_bus()) - len(find_tpus()),
        "gpus": count_gpus(),
        "version": importlib.metadata.version("torchtpu-go"),
        "default_cache": str(cache_home() / "programs"),
    }
