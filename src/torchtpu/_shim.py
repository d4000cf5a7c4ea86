"""Finds and loads the C++ shim."""

import ctypes
import functools
import os
import sys
from pathlib import Path

import torch
from filelock import FileLock

from torchtpu import _abi
from torchtpu._shim_build import ShimError, compile_library, library_name

NATIVE = Path(__file__).parent / "_native"


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "torchtpu"


def _library_path() -> Path:
    """Return the wheel's shim if it suits this torch, or else one built once and cached."""
    name = library_name()
    if (NATIVE / name).exists():
        return NATIVE / name
    folder = cache_home() / "shim"
    if not (folder / name).exists():
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(folder / f"{name}.lock"):
            if not (folder / name).exists():
                print(f"torchtpu: building for torch {torch.__version__}, once...", file=sys.stderr)
                compile_library(folder / name)
    return folder / name


@functools.cache
def load() -> ctypes.CDLL | ShimError:
    """Return the shim, or the reason that there is none. That must not break `import torch`."""
    try:
        return _abi.load(_library_path(), "shim")
    except ShimError as error:
        return error
    except OSError as error:
        return ShimError(
            f"torchtpu could not store or load its shim ({error}): "
            "set XDG_CACHE_HOME to a folder that you can write and run programs from."
        )


def shim() -> ctypes.CDLL:
    loaded = load()
    if isinstance(loaded, ShimError):
        raise RuntimeError(str(loaded))
    return loaded
