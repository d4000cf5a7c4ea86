"""Gives a dry plan a Hub cache of its own, and keeps only what was truly downloaded to it.

A script may save to any path, in the user's cache too, so it cannot be allowed to write there.
"""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from torchtpu._shim import cache_home

_REPOSITORIES = "*s--*"


def _users_cache() -> Path:
    home = os.environ.get("HF_HOME") or cache_home().with_name("huggingface")
    given = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    return Path(given or Path(home, "hub")).expanduser().resolve()


def _mirror(real: Path, own: Path) -> None:
    """Content is linked. The small files beside it are copied, since a download rewrites them."""
    for file in real.glob(f"{_REPOSITORIES}/**/*"):
        if file.is_file() and os.access(file, os.R_OK):
            inner = file.relative_to(real)
            (own / inner).parent.mkdir(parents=True, exist_ok=True)
            if inner.parts[1] in ("refs", "trees"):
                shutil.copyfile(file, own / inner)
            else:
                (own / inner).symlink_to(file)


def _is_as_downloaded(file: Path, name: str, digests: set[str]) -> bool:
    """The Hub names a large file by its SHA-256, and a small one as Git does. A mirror need not."""
    whole, as_in_git = hashlib.sha256(), hashlib.sha1(b"blob %d\0" % file.stat().st_size)
    with file.open("rb") as content:
        while chunk := content.read(1 << 20):
            whole.update(chunk)
            as_in_git.update(chunk)
    return whole.hexdigest() in digests or name in (whole.hexdigest(), as_in_git.hexdigest())


def _keep_downloads(own: Path, real: Path, digests: set[str]) -> None:
    """Nothing that the user's cache has is replaced."""

    def vacant(path: Path) -> Path | None:
        kept = real / path.relative_to(own)
        return None if os.path.lexists(kept) else kept

    # A snapshot is a tree of relative links to blobs.
    for link in filter(Path.is_symlink, list(own.glob(f"{_REPOSITORIES}/snapshots/**/*"))):
        blob = Path(os.path.normpath(link.parent / link.readlink()))
        if not (kept := vacant(link)) or not blob.is_relative_to(own):
            continue
        if kept_blob := vacant(blob):
            file = blob.resolve()
            is_own = file.is_relative_to(own) and file.is_file()
            if not is_own or not _is_as_downloaded(file, blob.name, digests):
                continue
            kept_blob.parent.mkdir(parents=True, exist_ok=True)
            file.rename(kept_blob)
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.symlink_to(link.readlink())
    for ref in filter(Path.is_file, own.glob(f"{_REPOSITORIES}/refs/**/*")):
        snapshots = real / ref.relative_to(own).parts[0] / "snapshots"
        commits = {os.fsencode(each.name) for each in snapshots.glob("*")}
        if (kept := vacant(ref)) and ref.read_bytes() in commits:
            kept.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(ref, kept)


@contextlib.contextmanager
def lent(digests: set[str]) -> Iterator[Path]:
    """Yield the plan's cache. By the end, `digests` has the SHA-256 of what the Hub has sent."""
    real = _users_cache()
    keeps = real.is_dir() and os.access(real, os.W_OK)
    # Within the user's cache there is room for a model, and keeping it is a rename.
    with tempfile.TemporaryDirectory(prefix=".dry-plan-", dir=real if keeps else None) as own:
        _mirror(real, Path(own))
        yield Path(own)
        if keeps:
            _keep_downloads(Path(own), real, digests)
