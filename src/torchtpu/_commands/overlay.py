"""Lets a script believe that it changes files, while the real ones stay as they are.

What it writes goes to the same path within a shadow folder, and what it removes is only hidden from
it. This covers all that goes through Python's `open` and `os`. A mount would cover more, but
containers and some distributions do not let users make one.
"""

import builtins
import errno
import functools
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

_Function = Callable[..., Any]
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


def _failure(number: int, path: Path) -> OSError:
    return OSError(number, os.strerror(number), str(path))


class Overlay:
    """The files as the script sees them. Its paths are absolute, and have no links as folders."""

    def __init__(self, shadow: Path, real_folders: list[Path]) -> None:
        self.shadow = shadow.resolve()
        self.real_folders = [folder.resolve() for folder in real_folders]
        self.hidden: set[Path] = set()

    def resolved(self, path: Any, dir_fd: int | None = None, follows: bool = False) -> Path:
        if isinstance(path, int):
            path, dir_fd = ".", path
        start = Path(f"/proc/self/fd/{dir_fd}") if dir_fd is not None else Path()
        given = start / os.fsdecode(path)
        whole = given.parent.resolve() / given.name
        if given.name in ("", "..") or given == start:
            whole = given.resolve()
        if whole.is_relative_to(self.shadow):
            whole = "/" / whole.relative_to(self.shadow)
        is_link = follows and self.found(whole) == whole and whole.is_symlink()
        return whole.resolve() if is_link else whole

    def is_device(self, path: Path) -> bool:
        return path.parts[1:2] in (("dev",), ("proc",), ("sys",)) and "shm" not in path.parts

    def is_real(self, path: Path) -> bool:
        return self.is_device(path) or any(map(path.is_relative_to, self.real_folders))

    def _shadow_of(self, path: Path) -> Path:
        return path if self.is_real(path) else self.shadow / path.relative_to("/")

    def _is_hidden(self, path: Path) -> bool:
        return not self.hidden.isdisjoint((path, *path.parents))

    def found(self, path: Path) -> Path:
        """Return where the path's content is. A folder that exists in both is the real one."""
        shadow = self._shadow_of(path)
        is_shadowed = os.path.lexists(shadow) and not (shadow.is_dir() and path.is_dir())
        return shadow if is_shadowed or self._is_hidden(path) else path

    def _vacant(self, path: Path) -> Path:
        """Return the place for something new."""
        if not self.found(path.parent).is_dir():
            raise _failure(errno.ENOENT, path)
        self._shadow_of(path).parent.mkdir(parents=True, exist_ok=True)
        return self._shadow_of(path)

    def writable(self, path: Path, keeps_content: bool = True) -> Path:
        old, shadow = self.found(path).resolve(), self._vacant(path)
        if old.is_dir():
            shadow.mkdir(exist_ok=True)
        elif old != shadow and old.exists() and not self.is_real(path):
            shadow.unlink(missing_ok=True)
            shutil.copyfile(old, shadow) if keeps_content else shadow.touch()
        return shadow

    def created(self, path: Path) -> Path:
        if os.path.lexists(self.found(path)):
            raise _failure(errno.EEXIST, path)
        return self._vacant(path)

    def entries(self, path: Path) -> list[os.DirEntry[str]]:
        entries: dict[str, os.DirEntry[str]] = {}
        for folder in dict.fromkeys((self.found(path), self._shadow_of(path))):
            if folder == self.found(path) or folder.is_dir():
                entries |= {entry.name: entry for entry in os.scandir(folder)}
        return [entry for name, entry in entries.items() if self._exists(path / name)]

    def _exists(self, path: Path) -> bool:
        return path not in self.hidden or os.path.lexists(self._shadow_of(path))

    def is_changed(self, folder: Path) -> bool:
        return not self.is_real(folder) and self._shadow_of(folder).exists()

    def _is_folder(self, path: Path) -> bool:
        """This raises if there is nothing at the path."""
        if not os.path.lexists(found := self.found(path)):
            raise _failure(errno.ENOENT, path)
        return found.is_dir() and not found.is_symlink()

    def remove(self, path: Path, as_folder: bool) -> None:
        if self._is_folder(path) != as_folder:
            raise _failure(errno.ENOTDIR if as_folder else errno.EISDIR, path)
        if as_folder and self.entries(path):
            raise _failure(errno.ENOTEMPTY, path)
        if os.path.lexists(shadow := self._vacant(path)):
            shadow.rmdir() if as_folder else shadow.unlink()
        if not self.is_real(path):
            self.hidden.add(path)

    def move(self, source: Path, target: Path) -> None:
        is_folder = self._is_folder(source)
        if source == target:
            return
        if target.is_relative_to(source):
            raise _failure(errno.EINVAL, target)
        if os.path.lexists(self.found(target)):
            self.remove(target, is_folder)
        if is_folder:
            self.created(target).mkdir()
            for entry in self.entries(source):
                self.move(source / entry.name, target / entry.name)
            self.remove(source, as_folder=True)
        elif self.found(source) == self._shadow_of(source):
            shutil.move(self._shadow_of(source), self.created(target))
            self.hidden |= set() if self.is_real(source) else {source}
        else:
            # A checkpoint may be too large to copy.
            self.created(target).symlink_to(source)
            self.remove(source, as_folder=False)


class _Listing:
    """What `os.scandir` returns."""

    def __init__(self, entries: list[os.DirEntry[str]]) -> None:
        self.entries = iter(entries)

    def __iter__(self) -> Iterator[os.DirEntry[str]]:
        return self.entries

    def __next__(self) -> os.DirEntry[str]:
        return next(self.entries)

    def __enter__(self) -> "_Listing":
        return self

    def close(self, *_exception: object) -> None:
        pass

    __exit__ = close


def _stand_ins(files: Overlay) -> dict[str, _Function]:
    """Return what takes the place of each function of `os`. Each is given that function first."""
    at = files.resolved

    def read(real: _Function, path: Any, *rest: Any, **named: Any) -> Any:
        if not isinstance(path, int) and path:
            follows = named.get("follow_symlinks", real.__name__ not in ("lstat", "readlink"))
            whole = at(path, named.get("dir_fd"), follows)
            path = path if files.found(whole) == whole else files.found(whole)
        return real(path, *rest, **named)

    def open_(real: _Function, path: Any, flags: int, mode: int = 0o777, **named: Any) -> Any:
        if not flags & _WRITES or files.is_device(at(path, named.get("dir_fd"))):
            return read(real, path, flags, mode, **named)
        # A link in a real folder may lead out of it.
        if files.is_real(whole := at(path, named.get("dir_fd"), follows=True)):
            return real(path, flags, mode, **named)
        if flags & os.O_CREAT and flags & os.O_EXCL:
            return real(files.created(whole), flags, mode)
        return real(files.writable(whole, keeps_content=not flags & os.O_TRUNC), flags, mode)

    def list_(real: _Function, path: Any = ".") -> Any:
        if not files.is_changed(whole := at(path, follows=True)):
            return read(real, path)
        entries = files.entries(whole)
        return _Listing(entries) if real.__name__ == "scandir" else [e.name for e in entries]

    def make_folder(real: _Function, path: Any, mode: int = 0o777, **named: Any) -> None:
        real(files.created(at(path, **named)), mode)

    def remove(real: _Function, path: Any, **named: Any) -> None:
        files.remove(at(path, **named), as_folder=real.__name__ == "rmdir")

    def move(_: _Function, src: Any, dst: Any, **named: Any) -> None:
        files.move(at(src, named.get("src_dir_fd")), at(dst, named.get("dst_dir_fd")))

    def symlink(real: _Function, src: Any, dst: Any, *_: object, **named: Any) -> None:
        link = at(dst, named.get("dir_fd"))
        if not files.is_real(link):
            src = files.found(at(link.parent / os.fsdecode(src)))
        real(src, files.created(link))

    def link(real: _Function, src: Any, dst: Any, **named: Any) -> None:
        source = files.found(at(src, named.get("src_dir_fd")))
        made = files.created(at(dst, named.get("dst_dir_fd")))
        real(source, made) if files.is_real(source.resolve()) else made.symlink_to(source)

    def truncate(real: _Function, path: Any, length: int) -> None:
        real(path if isinstance(path, int) else files.writable(at(path, follows=True)), length)

    def describe(real: _Function, path: Any, *rest: Any, **named: Any) -> None:
        """The times, owner and permissions of a real file are left as they are."""
        if isinstance(path, int):
            if files.is_real(Path(f"/proc/self/fd/{path}").resolve()):
                real(path, *rest, **named)
            return
        found = files.found(at(path, named.pop("dir_fd", None))).resolve(strict=True)
        if files.is_real(found):
            real(found, *rest, **named)

    serving: dict[_Function, tuple[str, ...]] = {
        read: ("stat", "lstat", "access", "readlink", "chdir", "statvfs", "listxattr", "getxattr"),
        open_: ("open",),
        list_: ("listdir", "scandir"),
        make_folder: ("mkdir",),
        remove: ("remove", "unlink", "rmdir"),
        move: ("rename", "replace"),
        symlink: ("symlink",),
        link: ("link",),
        truncate: ("truncate",),
        describe: (
            "chmod",
            "fchmod",
            "chown",
            "fchown",
            "lchown",
            "utime",
            "setxattr",
            "removexattr",
        ),
    }
    return {name: stand_in for stand_in, names in serving.items() for name in names}


def install(files: Overlay) -> None:
    """Replace the functions for good, also under the names that modules have taken for them."""
    inside = threading.local()

    def replacing(real: _Function, stand_in: _Function) -> _Function:
        @functools.wraps(real)
        def replaced(*arguments: Any, **named: Any) -> Any:
            # The overlay itself works on the real files, through these same functions.
            if getattr(inside, "is_set", False):
                return real(*arguments, **named)
            inside.is_set = True
            try:
                return stand_in(real, *arguments, **named)
            finally:
                inside.is_set = False

        # As a built-in function, it must not become a method of a class that holds it.
        return staticmethod(replaced)

    @functools.wraps(real_open := builtins.open)
    def open_file(file: Any, *rest: Any, **named: Any) -> Any:
        if len(rest) < 7 and named.get("opener") is None:
            named["opener"] = lambda path, flags: os.open(path, flags, 0o666)
        return real_open(file, *rest, **named)

    new: dict[int, _Function] = {id(real_open): staticmethod(open_file)}
    for name, stand_in in _stand_ins(files).items():
        real = getattr(os, name)
        new[id(real)] = replacing(real, stand_in)
        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if real in able:
                able.add(new[id(real)])
    # Python's own imports keep the real functions.
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and name not in ("posix", "_io"):
            # `vars` would load a lazy module.
            names = object.__getattribute__(module, "__dict__")
            names.update({key: new[id(value)] for key, value in names.items() if id(value) in new})
