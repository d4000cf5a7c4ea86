"""Replaces names in PyTorch or a library, any of which a new release may have changed."""

import contextlib
import functools
import inspect
import json
import pkgutil
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any

import torch
import wrapt

from torchtpu import _runtime

# The parameters that each target has in all tested releases, as `parameters_of` writes them.
PARAMETERS: dict[str, str] = json.loads(Path(__file__).with_name("_parameters.json").read_text())
# What we have put in the place of each target.
_replacements: dict[str, object] = {}


def _exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def _place_of(target: str) -> tuple[Any, str]:
    module, _, path = target.partition(":")
    owner, _, name = path.rpartition(".")
    return pkgutil.resolve_name(f"{module}:{owner}"), name


def _has_attribute(target: str) -> bool:
    """An attribute of a class's instances is known by a method that names it."""
    module, _, path = target.partition(":")
    if not _exists(f"{module}:{path.rpartition('.')[0]}"):
        return False
    owner, name = _place_of(target)
    members = (each for base in getattr(owner, "__mro__", ()) for each in vars(base).values())
    codes = (getattr(inspect.unwrap(each), "__code__", None) for each in members if callable(each))
    return hasattr(owner, name) or any(
        isinstance(c, CodeType) and name in c.co_names for c in codes
    )


def _named_parameters(function: Any) -> list[inspect.Parameter] | None:
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [each for each in found if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def parameters_of(function: Any) -> str | None:
    """Return the names of the positional parameters, a star, and those of the others."""
    if (found := _named_parameters(function)) is None:
        return None
    names = [each.name for each in found]
    names.insert(sum(each.kind != each.KEYWORD_ONLY for each in found), "*")
    return " ".join(names)


def _is_called_alike(target: str) -> bool:
    """A target may gain parameters, if they have defaults and follow the positional ones."""
    function = pkgutil.resolve_name(target)
    if target not in PARAMETERS or function == _replacements.get(target):
        return True
    if (found := _named_parameters(function)) is None:
        return False
    positional, keywords = (part.split() for part in PARAMETERS[target].split("*"))
    in_order = [each.name for each in found if each.kind != each.KEYWORD_ONLY]
    required = {each.name for each in found if each.default is each.empty}
    return (
        in_order[: len(positional)] == positional
        and {*keywords} <= {each.name for each in found}
        and required <= {*positional, *keywords}
    )


def _warn_once_it_matters(complaint: str) -> None:
    """A script that never uses the device has lost nothing."""
    _runtime.when_started(lambda: warnings.warn(complaint, stacklevel=1))


def _with_remedy(problem: str) -> str:
    return (
        f"with torch {torch.__version__} and these packages, {problem}: install a newer "
        "torchtpu-go, or older releases of them. See errors.md#a-patch-does-not-fit in its manual."
    )


def _passing_on_new_parameters(new: Any, original: Any, problem: str) -> Any:
    """A call that uses a parameter which the replacement lacks goes to the original."""
    accepted = inspect.signature(new, follow_wrapped=False)
    complain = functools.cache(lambda: _warn_once_it_matters(_with_remedy(problem)))

    @functools.wraps(new)
    def call(*args: Any, **named: Any) -> Any:
        try:
            accepted.bind(*args, **named)
        except TypeError:
            complain()
            return original(*args, **named)
        return new(*args, **named)

    return call


@dataclass(frozen=True)
class Patch:
    """Replaces all of its targets, or else none of them."""

    targets: tuple[str, ...]
    """Each is written as "module:attribute"."""
    replace: Callable[..., Any]
    """It takes the targets' values and then the caller's arguments, and returns the new values."""
    otherwise: str
    """What happens if the patch is skipped."""
    only_with: str | None
    """If this does not exist, there is nothing to patch and nothing is lost."""
    uses: tuple[str, ...] = ()
    """The private attributes that the replacements rely on, written as the targets are."""
    _turn: Any = field(default_factory=threading.RLock)

    def is_needed(self) -> bool:
        return self.only_with is None or _exists(self.only_with)

    def problem(self) -> str | None:
        """Say why the patch would be skipped, if it would. This imports the targets' modules."""
        if not self.is_needed():
            return None
        gone = [t for t in self.targets if not _exists(t)]
        if gone := gone or [name for name in self.uses if not _has_attribute(name)]:
            cause = f"there is no {' or '.join(gone)}"
        elif changed := [t for t in self.targets if not _is_called_alike(t)]:
            cause = f"the parameters of {' and '.join(changed)} have changed"
        else:
            return None
        return f"{cause.replace(':', '.')}, so {self.otherwise}"

    def apply(self, *arguments: object) -> None:
        """Patch until the process ends, or else warn of what is lost."""
        self._swap(arguments)

    def apply_when_imported(self) -> None:
        """Patch as soon as something else has imported the first target's module."""
        wrapt.register_post_import_hook(lambda _: self.apply(), self.targets[0].partition(":")[0])

    def complaint(self) -> str | None:
        """Return the problem, if there is one, as a message that also gives the remedy."""
        problem = self.problem()
        return problem and _with_remedy(problem)

    def require(self, *arguments: object) -> None:
        """Patch until the process ends, for a feature that is not safe without it."""
        if complaint := self.complaint():
            raise RuntimeError(complaint)
        self._swap(arguments)

    @contextlib.contextmanager
    def applied(self, *arguments: object) -> Iterator[bool]:
        """Patch within a block, which is told whether that was done. Threads take turns."""
        with self._turn:
            saved = self._swap(arguments)
            try:
                yield bool(saved)
            finally:
                for owner, name, value in saved:
                    setattr(owner, name, value)

    def _swap(self, arguments: tuple[object, ...]) -> list[tuple[Any, str, Any]]:
        if complaint := self.complaint():
            _warn_once_it_matters(complaint)
        if complaint or not self.is_needed():
            return []
        places = list(map(_place_of, self.targets))
        made = self.replace(*(getattr(*place) for place in places), *arguments)
        saved = []
        made = made if len(places) > 1 else [made]
        for target, (owner, name), new in zip(self.targets, places, made, strict=True):
            if inspect.isfunction(new):
                original = getattr(owner, name)
                if target in PARAMETERS and parameters_of(original) != PARAMETERS[target]:
                    problem = f"a call of {name} has new parameters, so {self.otherwise}"
                    new = _passing_on_new_parameters(new, original, problem)
                # Pickle finds a function by these names, and insists on finding the same one.
                new.__module__, _, new.__qualname__ = target.partition(":")
            # A static method must be put back as one, and getattr would unwrap it.
            read: Any = inspect.getattr_static if isinstance(owner, type) else getattr
            saved.append((owner, name, read(owner, name)))
            setattr(owner, name, new)
            _replacements[target] = getattr(owner, name)
        return saved


def rebind(original: object, new: object, name: str, package: str) -> None:
    """Give the new value to each module of a package that has already imported the original."""
    for module_name, module in list(sys.modules.items()):
        names = (
            getattr(module, "__dict__", {}) if f"{module_name}.".startswith(f"{package}.") else {}
        )
        if names.get(name) is original:
            names[name] = new


# Every patch that has been declared, whether or not it has been applied.
PATCHES: list[Patch] = []


def patch(
    *targets: str, otherwise: str, only_with: str | None = None, uses: tuple[str, ...] = ()
) -> Callable[[Callable[..., Any]], Patch]:
    """Declare a patch, by decorating the function that makes its replacements."""

    def declare(replace: Callable[..., Any]) -> Patch:
        PATCHES.append(Patch(targets, replace, otherwise, only_with, uses))
        return PATCHES[-1]

    return declare
