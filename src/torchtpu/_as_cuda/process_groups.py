"""Gives our backend to the process groups that a script would use for tensors on CUDA."""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from torchtpu import _aliases, _groups
from torchtpu._patching import patch

_Function = Callable[..., Any]

# For each backend that took the place of another, the one that the script last named.
_asked_for: dict[str, str] = {}


def apply() -> None:
    _serve_nccl.require()


def _ours(backend: str | None) -> str | None:
    """Gloo stays in charge of the CPU where it was named, since some calls work only with it."""
    if backend is None:
        return None
    named = backend.lower().replace(" ", "")
    if named == "nccl" or named in _aliases.device_types:
        served = _groups.NAME
    else:
        pairs = ("cpu:gloo,cuda:gloo" if named == "gloo" else named).split(",")
        is_aliased = [pair.partition(":")[0] in _aliases.device_types for pair in pairs]
        served = ",".join(
            f"tpu:{_groups.NAME}" if is_ours else pair
            for pair, is_ours in zip(pairs, is_aliased, strict=True)
        )
    _asked_for[served] = named
    return served


@patch(
    *(
        f"torch.distributed:{name}"
        for name in ("init_process_group", "new_group", "get_backend", "is_nccl_available")
    ),
    otherwise="scripts for CUDA cannot run on tpu, since NCCL would look for a GPU",
)
def _serve_nccl(
    start: _Function, make_group: _Function, get_backend: _Function, _is_available: object
) -> tuple[_Function, ...]:
    """Scripts choose their device by the backend's name, so they are told the one they gave."""

    @functools.wraps(start)
    def init_process_group(backend: str | None = None, *rest: Any, **named: Any) -> None:
        start(_ours(backend), *rest, **{k: _aliases.renamed(v) for k, v in named.items()})

    @functools.wraps(make_group)
    def new_group(
        ranks: Any = None, timeout: Any = None, backend: Any = None, *rest: Any, **named: Any
    ) -> Any:
        # Our groups are bound to no device.
        named.pop("device_id", None)
        return make_group(ranks, timeout, _ours(backend), *rest, **named)

    @functools.wraps(get_backend)
    def get_named_backend(group: Any = None) -> Any:
        backend = get_backend(group)
        default = "nccl" if backend == _groups.NAME else backend
        return dist.Backend(_asked_for.get(backend, default))

    return init_process_group, new_group, get_named_backend, lambda: True
