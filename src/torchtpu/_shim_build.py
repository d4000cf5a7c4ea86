"""Compiles the C++ shim for the installed torch. The wheel's build runs this file on its own."""

import hashlib
import os
import shlex
import subprocess
from pathlib import Path

import torch

SOURCES = Path(__file__).parent / "_native" / "csrc"


class ShimError(RuntimeError):
    """The shim cannot be built or loaded."""


def library_name() -> str:
    """Name the shim by its source and the exact torch, so that a mismatched one is never loaded."""
    digest = hashlib.sha256(
        f"{torch.version.git_version} {torch.compiled_with_cxx11_abi()}".encode()
    )
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    return f"shim-{torch.__version__}-{os.uname().machine}-{digest.hexdigest()[:16]}.so"


def compiler_command(*options: str) -> list[str]:
    """Return the command that compiles `unity_source()` from its standard input."""
    torch_root = Path(torch.__file__).parent
    return [
        *shlex.split(os.environ.get("CXX") or "c++"),
        *("-std=c++20", "-DNDEBUG", "-DAT_PER_OPERATOR_HEADERS"),
        f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}",
        *("-isystem", str(torch_root / "include"), "-I", str(SOURCES)),
        *("-x", "c++", "-", *options),
    ]


def unity_source() -> str:
    """Join the files into one unit, so that PyTorch's headers are parsed once."""
    return "".join(f'#include "{source.name}"\n' for source in sorted(SOURCES.glob("*.cpp")))


def compile_library(library: Path) -> None:
    """Build the shim. It appears at `library` whole or not at all."""
    partial = library.with_suffix(".partial")
    # It needs no run path: torch has loaded its libraries before the shim is.
    command = compiler_command(
        *("-O2", "-fPIC", "-shared", "-s", "-fvisibility=hidden", "-o", str(partial)),
        *("-L", str(Path(torch.__file__).parent / "lib"), "-lc10", "-ltorch_cpu"),
    )
    problem = f"torchtpu must build its shim for torch {torch.__version__}"
    try:
        result = subprocess.run(command, input=unity_source(), capture_output=True, text=True)
    except FileNotFoundError:
        raise ShimError(
            f"{problem}, but the C++ compiler {command[0]!r} is missing: install g++, or set CXX. "
            "See errors.md#the-shim-does-not-build in torchtpu's manual."
        ) from None
    if result.returncode != 0:
        raise ShimError(f"{problem}, but the C++20 compiler failed:\n{result.stderr[-4000:]}")
    partial.replace(library)
