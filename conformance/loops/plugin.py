"""Builds the plugin that refuses work, and tells it when to."""

import ctypes
import os
import subprocess
from pathlib import Path

from torchtpu._host import describe_host

# What the CPU plugin says of the arguments by which it is made to refuse.
REFUSAL = "_Args size"


def build(source: Path, folder: Path) -> str:
    """Compile a wrapper of the CPU plugin, and return its path."""
    cpu, library = Path(describe_host()["plugins"]["cpu"]), folder / f"{source.stem}.so"
    options = ["-shared", "-fPIC", f'-DCPU_PLUGIN="{cpu}"', f"-I{cpu.parent / 'include'}"]
    subprocess.run(["cc", *options, source, "-o", library], check=True)
    return str(library)


def build_refusing(folder: Path) -> str:
    return build(Path(__file__).with_name("refusing_plugin.c"), folder)


def refuse(what: str, after: int, count: int) -> None:
    """Let some "launches" or "compiles" pass, and refuse the next few."""
    library = ctypes.CDLL(os.environ["TORCH_TPU_BACKEND"])
    (ctypes.c_int * 2).in_dll(library, what)[:] = after, count
