"""Replaces names in PyTorch or a library, any of which a new release may have taken away."""

import contextlib
import inspect
import pkgutil
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import wrapt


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
    _turn: Any = field(default_factory=threading.RLock)

    def _is_needed(self) -> bool:
        return self.only_with is None or _exists(self.only_with)

    def problem(self) -> str | None:
        """Say why the patch would be skipped, if it would. This imports the targets' modules."""
        gone = [t.replace(":", ".") for t in self.targets if self._is_needed() and not _exists(t)]
        return f"there is no {' or '.join(gone)}, so {self.otherwise}" if gone else None

    def apply(self, *arguments: object) -> None:
        """Patch until the process ends, or skip it."""
        self._swap(arguments)

    def apply_when_imported(self) -> None:
        """Patch as soon as something else has imported the first target's module."""
        wrapt.register_post_import_hook(lambda _: self.apply(), self.targets[0].partition(":")[0])

    def complaint(self) -> str | None:
        """Return the problem, if there is one, as a message that also gives the remedy."""
        problem = self.problem()
        return problem and (
            f"with torch {torch.__version__} and these packages, {problem}: "
            "install a newer torchtpu-go, or older releases of them"
        )

    def apply_or_warn(self, *arguments: object) -> None:
        """Patch until the process ends, or else warn of what is lost."""
        if complaint := self.complaint():
            warnings.warn(complaint, stacklevel=2)
        self._swap(arguments)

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
        if not self._is_needed() or self.problem():
            return []
        places = list(map(_place_of, self.targets))
        made = self.replace(*(getattr(*place) for place in places), *arguments)
        saved = []
        made = made if len(places) > 1 else [made]
        for target, (owner, name), new in zip(self.targets, places, made, strict=True):
            if inspect.isfunction(new):
                # Pickle finds a function by these names, and insists on finding the same one.
                new.__module__, _, new.__qualname__ = target.partition(":")
            # A static method must be put back as one, and getattr would unwrap it.
            read: Any = inspect.getattr_static if isinstance(owner, type) else getattr
            saved.append((owner, name, read(owner, name)))
            setattr(owner, name, new)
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
    *targets: str, otherwise: str, only_with: str | None = None
) -> Callable[[Callable[..., Any]], Patch]:
    """Declare a patch, by decorating the function that makes its replacements."""

    def declare(replace: Callable[..., Any]) -> Patch:
        PATCHES.append(Patch(targets, replace, otherwise, only_with))
        return PATCHES[-1]

    return declare
