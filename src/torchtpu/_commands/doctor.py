"""Show what is installed, check that tpu works, and say how to mend what does not."""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from humanize import naturalsize

from torchtpu import _adapters, _patches, _shim
from torchtpu._commands import probes
from torchtpu._messages import CacheSummary
from torchtpu._runtime import ask, choose_backend, untested_torch

_PACKAGES = ("torchtpu-go", "torch", "xla-cpu-pjrt", "onednn-cpu-gomp", "libtpu", "jax-cuda13-pjrt")
_CHIP_FILE = re.compile(r"/dev/(accel|vfio/)\d+")
# A process of its own, since a plugin may abort, and must not keep a chip from the suites.
_CHECK = """
import sys, torch, torchtpu
try:
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(64, 64), torch.randn(8, 64)
    expected = torch.autograd.grad(layer(x).tanh().sum(), layer.weight)[0]
    with torch.tpu.precision(torch.tpu.Precision.HIGHEST):
        actual = torch.autograd.grad(layer.tpu()(x.tpu()).tanh().sum(), layer.weight)[0].cpu()
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
except (RuntimeError, AssertionError) as error:
    sys.exit(str(error))
device = torch.tpu.get_device_properties()
print(f"{torch.tpu.device_count()} x {device.name} with {device.total_memory / 2**30:.1f} GiB")
"""
_SAMPLE = r"add|mul|mm|bmm|sum|softmax|sort|gather|cumsum|nn\.functional\.(conv2d|gelu|layer_norm)"
_SUITES = {
    "Conformance sample": ["conformance", "-j1", "-n4", "-dfloat32,bfloat16,int64", "-k", _SAMPLE],
    "Benchmarks": ["benchmarks", "--rivals=cpu", "-k", "step|token(?!, int8)|Small op"],
}
_PROBE_SECONDS, _SUITE_SECONDS = 300, 3600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--full",
        action="store_true",
        help="also try each assumption about TPUs, and time some models",
    )
    add("--patches", action="store_true", help="also list each name that torchtpu replaces")
    add("--report", type=Path, default=Path("torchtpu-report.md"), help="where --full writes")


def _versions() -> str:
    found = [f"Python {platform.python_version()}"]
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{name} {importlib.metadata.version(name)}")
    if notice := untested_torch():
        raise _LimitationError(f"{', '.join(found)}; {notice}")
    return ", ".join(found)


def _slot() -> str:
    if "torch_tpu" not in sys.modules or sys.modules["torch_tpu"].__name__ != "torchtpu":
        if importlib.util.find_spec("torch_tpu"):
            raise RuntimeError(
                "Google's torch-tpu is installed too, and PyTorch has one slot for the two: "
                "run `pip uninstall torch-tpu`"
            )
        _shim.shim()
        raise RuntimeError("another package has taken PyTorch's one slot: uninstall it")
    return "tpu is this package's"


class _LimitationError(Exception):
    """The device works, but some feature does not."""


def _patched() -> str:
    if problems := _adapters.declare_all() + _patches.problems():
        raise _LimitationError(
            "some are skipped: install a newer torchtpu-go, or older releases of these"
            + "".join(f"\n{'':17}{problem}" for problem in problems)
        )
    return (
        f"all {len(_patches.targets())} names that torchtpu replaces fit, and --patches lists them"
    )


def _libraries() -> str:
    is_used = os.environ.get("USE_TORCH_XLA", "1").upper() in ("1", "ON", "YES", "TRUE")
    if is_used and importlib.util.find_spec("torch_xla"):
        raise _LimitationError(
            "torch_xla is installed, so Transformers and Accelerate will use it and not tpu: "
            "set USE_TORCH_XLA=0, or uninstall it"
        )
    return "no torch_xla takes Transformers or Accelerate away"


def _backend() -> str:
    backend = choose_backend()
    return f"{backend['name']}, since {backend['reason']}"


def chip_holders(processes: Path = Path("/proc")) -> set[int]:
    holders = set()
    for descriptor in processes.glob("[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if _CHIP_FILE.fullmatch(str(descriptor.readlink())):
                holders.add(int(descriptor.parent.parent.name))
    return holders


def _devices() -> str:
    if choose_backend()["name"] == "tpu" and (holders := chip_holders()):
        ids = " ".join(map(str, sorted(holders)))
        raise RuntimeError(f"a chip is held by process {ids}: wait for it, or run `kill {ids}`")
    output, failure = _run_apart([sys.executable, "-c", _CHECK], _PROBE_SECONDS)
    if failure:
        raise RuntimeError(failure)
    return f"{output.strip()}; a layer's gradient matches the CPU's"


def _cache() -> str:
    try:
        summary: CacheSummary | None = ask("cache", action="show")
        if summary is None:
            return "off"
        folder = Path(summary["folder"])
        tempfile.TemporaryFile(dir=next(filter(Path.exists, [folder, *folder.parents]))).close()
    except (RuntimeError, OSError) as error:
        raise RuntimeError(
            f"{error}: set TORCH_TPU_CACHE_DIR to a folder that you can write"
        ) from None
    return f"{folder}, {summary['entries']} entries, {naturalsize(summary['bytes'], binary=True)}"


_CHECKS: dict[str, Callable[[], str]] = {
    "Versions": _versions,
    "Shim": lambda: Path(_shim.shim()._name).name,
    "Device": _slot,
    "Patches": _patched,
    "Libraries": _libraries,
    "Backend": _backend,
    "Hardware": _devices,
    "Cache": _cache,
}


def _run_apart(command: list[str], seconds: int) -> tuple[str, str]:
    """Return a command's output, and why it failed if it did. None of its processes outlives it."""
    paths = str(_shim.NATIVE / "suites"), os.environ.get("PYTHONPATH")
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            command,
            cwd=folder,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as process,
    ):
        ending = ""
        try:
            process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            ending = f"it did not end within {seconds} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output, errors = process.communicate()
    ending = ending or f"it ended with {process.returncode}"
    return output, f"{errors.strip()[-3000:]}\n({ending})".strip() if process.returncode else ""


def _sections() -> Iterator[tuple[str, str, str]]:
    """Run the probes and the suites, and yield the title, the output and the failure of each."""
    for name, probe in probes.PROBES.items():
        yield f"Assumed: {probe.__doc__}", *_run_apart([*probes.COMMAND, name], _PROBE_SECONDS)
    for title, arguments in _SUITES.items():
        print(f"Running: {title}. This takes some minutes.", flush=True)
        yield title, *_run_apart([sys.executable, "-m", *arguments], _SUITE_SECONDS)


def run(options: argparse.Namespace) -> int:
    needs = ("expecttest", "numpy", "torchvision", "transformers")
    if options.full and not all(map(importlib.util.find_spec, needs)):
        raise RuntimeError(
            "--full needs more packages: install torchtpu-go with the extra [doctor]"
        )
    lines, failed = [], False
    for title, check in _CHECKS.items():
        try:
            lines.append(f"ok     {title:9} {check()}")
        except _LimitationError as error:
            lines.append(f"WARN   {title:9} {error}")
        except RuntimeError as error:
            lines.append(f"FAULT  {title:9} {error}")
            failed = True
        print(lines[-1], flush=True)
    if options.patches:
        print(*(target.replace(":", ".") for target in _patches.targets()), sep="\n")
    if options.full:
        with options.report.open("w", encoding="utf-8", buffering=1) as report:
            print("# torchtpu doctor\n\n```", *lines, "```", sep="\n", file=report)
            for title, output, failure in [] if failed else _sections():
                print(f"{'FAULT' if failure else 'ok':6} {title}", flush=True)
                print(f"\n## {'FAILED. ' * bool(failure)}{title}", file=report)
                if output or failure:
                    print(f"\n```\n{output}{failure}\n```", file=report)
                failed |= bool(failure)
        print(f"Wrote {options.report}.")
    return int(failed)
