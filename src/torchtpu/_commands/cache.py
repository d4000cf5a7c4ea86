"""Look after the compilation cache."""

import argparse

from humanize import naturalsize

from torchtpu._messages import CacheSummary
from torchtpu._runtime import ask

_ACTIONS = {
    "show": "print its place, size and entries (default)",
    "verify": "check every entry, and exit with 1 if any is damaged",
    "prune": "drop the least recently used entries beyond TORCH_TPU_CACHE_LIMIT",
    "clear": "delete every entry",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = "; ".join(f"{name}: {text}" for name, text in _ACTIONS.items())
    parser.add_argument("action", nargs="?", default="show", choices=_ACTIONS, help=actions)


def run(options: argparse.Namespace) -> int:
    summary: CacheSummary | None = ask("cache", action=options.action)
    if summary is None:
        print("The cache is off, since TORCH_TPU_CACHE_DIR says so.")
        return 0
    size, limit = (naturalsize(n, binary=True) for n in (summary["bytes"], summary["limit"]))
    print(f"Place:   {summary['folder']}\nSize:    {size} of {limit}")
    print(f"Entries: {summary['entries']}")
    if options.action in ("prune", "clear"):
        print(f"Removed: {summary['removed']}")
    if options.action == "verify":
        print(f"Damaged: {len(summary['damaged'])}", *summary["damaged"], sep="\n  ")
    return int(bool(summary["damaged"]))
