"""Holds the Python source to the protocol. The build fails on any mismatch that this finds.

Each part of the protocol is declared in one place:

- internal/abi/abi.h has the constants, structs and functions. The compilers hold C++ and Go to it.
- cmd/libtorchtpu/commands.go has the JSON commands, their records and the enums.
- An op in the namespace `torchtpu` is declared by its schema, in C++ or in Python.
"""

import ast
import re
import runpy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).resolve().parent
_ABI = runpy.run_path(str(_ROOT / "src/torchtpu/_abi.py"))
# The functions that send the command that their first argument names, with the arguments they add.
_SENDERS = {"command": [], "_send": [], "_after_builds": [], "ask": ["host"]}

# The text of each file, by its path from the root.
Sources = dict[str, str]


def read_sources() -> Sources:
    patterns = ("src/**/*.py", "conformance/**/*.py", "csrc/*.cpp", "internal/abi/*")
    files = (file.relative_to(_ROOT) for pattern in patterns for file in _ROOT.glob(pattern))
    return {str(file): (_ROOT / file).read_text() for file in files if "_native" not in file.parts}


def ask_core() -> dict[str, Any]:
    """Return what commands.go declares, as the built core tells it."""
    core = _ABI["load"](_ROOT / "src/torchtpu/_native/libtorchtpu.so", "core")
    return dict(_ABI["send"](core, "protocol", {}))


def _name_of(node: ast.AST) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", None) or ""


def _in_command(call: ast.Call, commands: dict[str, list[str]]) -> Iterator[str]:
    if call.args and isinstance(call.args[0], ast.Constant):
        name = str(call.args[0].value)
        given = sorted([*_SENDERS[_name_of(call.func)], *(str(k.arg) for k in call.keywords)])
        if name not in commands:
            yield f"there is no command {name!r}"
        elif given != sorted(commands[name]):
            yield f"the command {name!r} takes {commands[name]}, not {given}"


def _in_c_call(call: ast.Call, parameters: list[str]) -> Iterator[str]:
    # To ctypes all functions are alike, so one that is passed must bear its parameter's name.
    names = [_name_of(argument) for argument in call.args]
    if len(names) != len(parameters) or any(
        name.startswith("torchtpu_") and name != f"torchtpu_{parameter}"
        for name, parameter in zip(names, parameters, strict=True)
    ):
        yield f"{_name_of(call.func)} takes {parameters}"


def _in_node(node: ast.AST, commands: dict[str, Any], functions: dict[str, Any]) -> Iterator[str]:
    if isinstance(node, ast.Attribute):
        if node.attr.startswith("torchtpu_") and node.attr not in functions:
            yield f"abi.h does not declare {node.attr}"
    elif isinstance(node, ast.Call) and _name_of(node.func) in functions:
        yield from _in_c_call(node, list(functions[_name_of(node.func)].parameters))
    elif isinstance(node, ast.Call) and _name_of(node.func) in _SENDERS:
        yield from _in_command(node, commands)


def _members(module: ast.Module, name: str) -> dict[str, object]:
    """Return the annotations of a record's fields, or the values of an enum's members."""
    members: dict[str, object] = {}
    classes = (node for node in module.body if isinstance(node, ast.ClassDef) and node.name == name)
    for line in (line for found in classes for line in found.body):
        if isinstance(line, ast.AnnAssign):
            # Go's types do not say what may be left out.
            annotation = re.sub(r"NotRequired\[(.*)\]", r"\1", ast.unparse(line.annotation))
            members[_name_of(line.target)] = annotation.removesuffix(" | None")
        elif isinstance(line, ast.Assign):
            members[_name_of(line.targets[0])] = ast.literal_eval(line.value)
    return members


def _in_classes(modules: dict[str, ast.Module], classes: dict[str, Any]) -> Iterator[str]:
    for path, declared in classes.items():
        *folders, name = path.split(".")
        file = f"src/torchtpu/{'/'.join(folders)}.py"
        found = _members(modules.get(file, ast.parse("")), name)
        for member in sorted(declared.keys() | found.keys()):
            here, in_go = found.get(member, "missing"), declared.get(member, "missing")
            if here != in_go:
                yield f"{file}: {name}.{member} is {here}, but in Go it is {in_go}"


def _in_ops(sources: Sources) -> Iterator[str]:
    schemas = r'"(\w+)\((?:\) ->|[\w.\[\]]+ \w|\{_[A-Z]+\})|^_\w+ = "torchtpu::(\w+)"$'
    defined = {
        "".join(names) for text in sources.values() for names in re.findall(schemas, text, re.M)
    }
    for file, text in sources.items():
        for name in re.findall(r'(?:ops\.torchtpu\.|"torchtpu::)(\w+)', text):
            if name not in defined:
                yield f"{file}: there is no op torchtpu::{name}"


def _in_constants(sources: Sources) -> Iterator[str]:
    bound = re.findall(r"(\w+) += C\.(TT_\w+)", sources["internal/abi/abi.go"])
    known = {constant for name, constant in bound if name.upper() == constant[3:].replace("_", "")}
    for constant in sorted(set(re.findall(r"\bTT_\w+", sources["internal/abi/abi.h"])) - known):
        yield f"internal/abi/abi.go: {constant} has no Go constant of the same name"


def mismatches(sources: Sources, declared: dict[str, Any]) -> list[str]:
    modules = {file: ast.parse(text) for file, text in sources.items() if file.endswith(".py")}
    functions = _ABI["functions"](sources["internal/abi/abi.h"])
    in_calls = (
        f"{file}:{getattr(node, 'lineno', 0)}: {problem}"
        for file, module in modules.items()
        for node in ast.walk(module)
        for problem in _in_node(node, declared["commands"], functions)
    )
    in_classes = _in_classes(modules, declared["classes"])
    return [*in_calls, *in_classes, *_in_ops(sources), *_in_constants(sources)]


if __name__ == "__main__":
    raise SystemExit("\n".join(mismatches(read_sources(), ask_core())) or 0)
