"""Gives ctypes the types of the functions that abi.h declares. The build also runs this file."""

import ctypes
import json
import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

HEADER = Path(__file__).parent / "_native" / "csrc" / "abi.h"

# Every other type is a pointer.
_TYPES = {
    "void": None,
    "int": ctypes.c_int,
    "int64_t": ctypes.c_int64,
    "uint64_t": ctypes.c_uint64,
    "const char*": ctypes.c_char_p,
}


class Function(NamedTuple):
    library: str
    result: str
    parameters: dict[str, str]
    """The C type of each, by its name."""


def functions(header: str) -> dict[str, Function]:
    found = {}
    for library, section in re.findall(r"// The (core|shim)'s functions(.*?)\n\n", header, re.S):
        declarations = re.findall(r"^([\w *]+) (torchtpu_\w+)\(([^;]*)\);", section, re.M)
        for result, name, listed in declarations:
            pairs = (each.rsplit(maxsplit=1) for each in listed.split(",") if each != "void")
            found[name] = Function(library, result, {key: kind.strip() for kind, key in pairs})
    return found


def _ctype(kind: str) -> Any:
    is_pointer = kind not in _TYPES and (kind.endswith("*") or kind.startswith("tt_"))
    return ctypes.c_void_p if is_pointer else _TYPES[kind]


def load(path: Path, which: Literal["core", "shim"]) -> ctypes.CDLL:
    """Load a library, and raise OSError if it does not agree with the header."""
    header, library = HEADER.read_text(), ctypes.CDLL(str(path))
    for name, declared in functions(header).items():
        if declared.library == which:
            if not hasattr(library, name):
                raise OSError(f"{path} lacks {name}, which abi.h declares")
            function = getattr(library, name)
            function.restype = _ctype(declared.result)
            function.argtypes = list(map(_ctype, declared.parameters.values()))
    # The shim needs no such check, since its file is named by a hash of its source.
    if which == "core" and send(library, "header", {}) != header:
        raise OSError(f"{path} was built from another abi.h than the shim")
    return library


def send(core: ctypes.CDLL, name: str, arguments: dict[str, object]) -> Any:
    text = core.torchtpu_command(json.dumps({"name": name, "arguments": arguments}).encode())
    reply = json.loads(ctypes.string_at(text))
    core.torchtpu_free(text)
    if "error" in reply:
        raise RuntimeError(reply["error"])
    return reply["result"]
