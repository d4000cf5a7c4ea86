"""Starts a rank for each chip."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.multiprocessing.spawn import start_processes

from torchtpu import _host, _ranks

from .. import runtime


def _enter(
    rank: int, ranks: list[dict[str, str]], function: Callable[..., Any], args: Sequence[Any]
) -> None:
    os.environ.update(ranks[rank])
    function(rank, *args)


def spawn(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    nprocs: int | None = None,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> None:
    """Run `fn(rank, *args)` on each rank. If a launcher has started the ranks, this is one."""
    count = nprocs or _host.ranks_for_host()
    if "WORLD_SIZE" in os.environ or count == 1:
        fn(runtime.local_ordinal(), *args)
    elif start_method == "spawn" and hasattr(sys.modules["__main__"], "__file__"):
        # Such a script counts on each rank to run its top level again.
        with _ranks.job(count) as ranks:
            start_processes(_enter, (ranks, fn, args), count)
    else:
        _ranks.launch(fn, args, count)


class MpModelWrapper:
    """Each rank has a copy of the model already."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.to = model.to
