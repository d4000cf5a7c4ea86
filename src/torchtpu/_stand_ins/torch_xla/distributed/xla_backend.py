"""Importing this lets `init_process_group` take `init_method="xla://"`."""

from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from ..runtime import world_size


def _meet(_url: str, **options: Any) -> Iterator[Any]:
    if world_size() > 1:
        yield from dist.rendezvous("env://", **options)
    else:
        yield dist.HashStore(), 0, 1


dist.register_rendezvous_handler("xla", _meet)
