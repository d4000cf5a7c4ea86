"""The `torchtpu` command."""

import argparse
import sys

from humanize import naturalsize

from torchtpu._runtime import upkeep_cache

_CACHE_ACTIONS = {
    "show": "print its place, size and entries (default)",
    "verify": "check every entry, and exit with 1 if any is damaged",
    "prune": "drop the least recently used entries beyond TORCH_TPU_CACHE_LIMIT",
    "clear": "delete every entry",
}


def _cache(action: str) -> int:
    summary = upkeep_cache(action)
    if summary is None:
        print("The cache is off, since TORCH_TPU_CACHE_DIR says so.")
        return 0
    size, limit = (naturalsize(summary[key], binary=True) for key in ("bytes", "limit"))
    print(f"Place:   {summary['folder']}\nSize:    {size} of {limit}")
    print(f"Entries: {summary['entries']}")
    if action in ("prune", "clear"):
        print(f"Removed: {summary['removed']}")
    if action == "verify":
        print(f"Damaged: {len(summary['damaged'])}", *summary["damaged"], sep="\n  ")
    return int(bool(summary["damaged"]))


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="torchtpu")
    commands = parser.add_subparsers(required=True, dest="command")
    cache = commands.add_parser("cache", help="look after the compilation cache")
    cache.add_argument(
        "action",
        nargs="?",
        default="show",
        choices=_CACHE_ACTIONS,
        help="; ".join(f"{name}: {text}" for name, text in _CACHE_ACTIONS.items()),
    )
    try:
        return _cache(parser.parse_args(arguments).action)
    except RuntimeError as error:
        parser.exit(2, f"torchtpu: {error}\n")


if __name__ == "__main__":
    sys.exit(main())
