"""Builds the Go core and the shim into src/torchtpu/_native.

Run it alone to rebuild a checkout, or with --warnings to fail on any warning in the shim.
"""

import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).resolve().parent
NATIVE = ROOT / "src/torchtpu/_native"


def build_core() -> None:
    if shutil.which("go") is None:
        raise SystemExit("torchtpu-go is built with Go: install Go 1.24 or later, and try again.")
    plugin = metadata.distribution("xla-cpu-pjrt")
    header = plugin.locate_file("xla_plugins/xla_cpu_pjrt/include/pjrt_c_api.h")
    (ROOT / "internal/pjrt/include").mkdir(exist_ok=True)
    shutil.copy(str(header), ROOT / "internal/pjrt/include")

    def go(verb: str, *arguments: str) -> bytes:
        command = ["go", verb, "-trimpath", "-buildvcs=false", *arguments]
        return subprocess.check_output(command, cwd=ROOT, env={**os.environ, "CGO_ENABLED": "1"})

    go("build", "-buildmode=c-shared", "-o", str(NATIVE / "libtorchtpu.so"), "./cmd/libtorchtpu")
    (NATIVE / "libtorchtpu.h").unlink(missing_ok=True)
    (NATIVE / "rules.txt").write_bytes(go("run", "./cmd/listrules"))


def shim_builder() -> dict[str, Any]:
    # Importing the package would need the very files that are being built.
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    return runpy.run_path(str(ROOT / "src/torchtpu/_shim_build.py"))


def check_shim_warnings() -> None:
    shim = shim_builder()
    command = shim["compiler_command"]("-fsyntax-only", "-Wall", "-Wextra", "-Werror")
    sys.exit(subprocess.run(command, input=shim["unity_source"](), text=True).returncode)


def build_shim() -> None:
    shutil.rmtree(NATIVE / "csrc", ignore_errors=True)
    shutil.copytree(ROOT / "csrc", NATIVE / "csrc")
    shutil.copy(ROOT / "internal/abi/abi.h", NATIVE / "csrc")
    shim = shim_builder()
    library = NATIVE / shim["library_name"]()
    # vLLM's environment has another release of torch, whose shim stays.
    for stale in set(NATIVE.glob(f"{library.name.rpartition('-')[0]}-*")) - {library}:
        stale.unlink()
    if not library.exists():
        shim["compile_library"](library)


def copy_suites() -> None:
    """`torchtpu doctor --full` runs these, on machines that have no checkout."""
    shutil.rmtree(NATIVE / "suites", ignore_errors=True)
    for name in ("benchmarks", "conformance", "examples"):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, NATIVE / "suites" / name, ignore=ignore)


def build() -> None:
    NATIVE.mkdir(exist_ok=True)
    copy_suites()
    with ThreadPoolExecutor() as pool:
        for part in [pool.submit(build_core), pool.submit(build_shim)]:
            part.result()
    # It loads the core, and Go cannot be unloaded, so it has a process of its own.
    if subprocess.run([sys.executable, ROOT / "check_protocol.py"]).returncode != 0:
        raise SystemExit("Python, C++ and Go do not agree on their protocol.")


class NativeBuildHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if sys.platform != "linux":
            raise SystemExit("torchtpu-go runs on Linux alone, as the PJRT plugins do.")
        build()
        # Neither library links Python, so one wheel serves every version of it.
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_")
        build_data["pure_python"] = False


if __name__ == "__main__":
    check_shim_warnings() if "--warnings" in sys.argv else build()
