"""Finds the lines of the user's files that ask a tensor whether it is on CUDA.

The answer stays no. Compiled code would get the true one whatever we patched, and the branch behind
such a test often launches a kernel for a GPU. So the user is told, before those lines run.
"""

import ast
import contextlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torchtpu import _sites
from torchtpu._patching import patch

# This lists the files that have been reported, so that a child process does not repeat them.
_REPORTED = "_TORCH_TPU_REPORTED"
# By custom, these hold a script's own choice of device, and are no tensors.
_SETTINGS = ("args", "cfg", "config", "opt", "options", "torch")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def apply() -> None:
    if os.environ.get("LOCAL_RANK", "0") != "0":
        return
    for module in list(sys.modules.values()):
        _report_file(getattr(module, "__dict__", {}).get("__file__"))
    _read_each_import.apply()
    if shell := "IPython" in sys.modules and sys.modules["IPython"].get_ipython():
        for cell in shell.history_manager.input_hist_parsed:
            _report("<cell>", cell)
        shell.events.register(
            "pre_run_cell", lambda run: _report("<cell>", shell.transform_cell(run.raw_cell))
        )


@patch(
    "importlib.machinery:SourceFileLoader.get_code",
    otherwise="tests of a tensor's device are reported only for the main script",
)
def _read_each_import(get_code: Callable[..., Any]) -> Callable[..., Any]:
    def report_and_get_code(loader: Any, name: str) -> Any:
        _report_file(loader.path)
        return get_code(loader, name)

    return report_and_get_code


def _report_file(file: object) -> None:
    if not isinstance(file, str) or not file.endswith(".py") or not _sites.is_users(file):
        return
    path, reported = Path(file).resolve(), os.environ.get(_REPORTED, "")
    # Python itself explains what is wrong with a file that cannot be read.
    with contextlib.suppress(OSError, SyntaxError, UnicodeError):
        is_new = str(path) not in reported.splitlines()
        if is_new and _report(file, importlib.util.decode_source(path.read_bytes())):
            os.environ[_REPORTED] = f"{reported}{path}\n"


def _report(name: str, source: str) -> bool:
    if found := lines_with_tests(source):
        lines = source.split("\n")
        print(
            "torchtpu: tensors are on tpu, so these lines find that they are not on CUDA. Edit any "
            "that turns off what you need, such as autocast or DDP:",
            *(f"  {name}:{number}: {lines[number - 1].strip()}" for number in found),
            sep="\n",
            file=sys.stderr,
        )
    return bool(found)


def lines_with_tests(source: str) -> list[int]:
    try:
        tree = ast.parse(source if "cuda" in source else "")
    except (SyntaxError, ValueError):
        return []
    cuda_names = _names_of(list(ast.walk(tree)), lambda value: _mentions(value, "cuda"))
    found = set()
    for scope in [tree, *(node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS))]:
        nodes = list(_within(scope))
        own_names = _names_of(nodes, _is_own_device)
        found |= {
            node.lineno for node in nodes if _is_test(node, own_names, cuda_names - own_names)
        }
    return sorted(found)


def _within(scope: ast.AST) -> Iterator[Any]:
    for node in ast.iter_child_nodes(scope):
        if not isinstance(node, _FUNCTIONS):
            yield node
            yield from _within(node)


def _names_of(nodes: list[Any], is_wanted: Callable[[ast.expr], bool]) -> set[str]:
    """Return the variables and attributes that are assigned a wanted value."""
    return {
        ast.unparse(target)
        for node in nodes
        if isinstance(node, ast.Assign) and is_wanted(node.value)
        for target in node.targets
    }


def _mentions(tree: ast.AST, word: str) -> bool:
    constants = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return any(isinstance(text, str) and word in text for text in constants)


def _is_own_device(node: ast.AST, names: frozenset[str] | set[str] = frozenset()) -> bool:
    """Say whether an expression is a tensor's device, or a string that is made from it."""
    match node:
        case ast.Attribute(owner, "type") | ast.Call(ast.Name("str"), [owner]):
            return _is_own_device(owner, names)
        case ast.Attribute(ast.Name(owner) | ast.Attribute(_, owner), "device"):
            return owner not in _SETTINGS
        case ast.Attribute(_, "device") | ast.Call(ast.Attribute(_, "type"), [], []):
            return True
    return ast.unparse(node) in names


def _is_test(node: ast.AST, own_names: set[str], cuda_names: set[str]) -> bool:
    sides: list[ast.AST]
    match node:
        case ast.Attribute(_, "is_cuda", ast.Load()):
            return ast.unparse(node) not in cuda_names
        case ast.Compare(ast.Attribute(_, "device"), _, [ast.Constant()]):
            # A torch.device equals no string on CUDA either, so this is a string of the script's.
            return False
        case ast.Compare(left, _, others) | ast.Call(ast.Attribute(left, "startswith"), others):
            sides = [left, *others]
        case ast.Match(subject, cases):
            sides = [subject, *(case.pattern for case in cases)]
        case _:
            return False
    names = [ast.unparse(side).removesuffix(".type") for side in sides]
    is_cuda = [
        name in cuda_names or _mentions(side, "cuda")
        for name, side in zip(names, sides, strict=True)
    ]
    asks_a_tensor = any(
        _is_own_device(side, own_names) and not cuda
        for side, cuda in zip(sides, is_cuda, strict=True)
    )
    return asks_a_tensor and any(is_cuda) and not any(_mentions(side, "tpu") for side in sides)
