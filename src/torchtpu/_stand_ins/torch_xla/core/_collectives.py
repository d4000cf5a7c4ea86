"""The collectives of `xla_model`, which need no process group from the script."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchtpu import _groups

from ..runtime import world_size

Groups = Sequence[Sequence[int]] | None

# On booleans, the least is the conjunction and the greatest the disjunction.
_OPS = {"sum": "SUM", "mul": "PRODUCT", "min": "MIN", "max": "MAX", "and": "MIN", "or": "MAX"}


@functools.cache
def _subgroup(_world: object, groups: tuple[tuple[int, ...], ...]) -> Any:
    return dist.new_subgroups_by_enumeration(list(map(list, groups)))[0]


def _group(groups: Groups = None) -> Any:
    if not dist.is_initialized():
        dist.init_process_group(_groups.NAME)
    return _subgroup(dist.group.WORLD, tuple(map(tuple, groups))) if groups else dist.group.WORLD


def _reduce(kind: str, tensor: Tensor, scale: float, groups: Groups) -> Tensor:
    if kind not in _OPS:
        raise ValueError(f"{kind!r} is no reduction: use one of {', '.join(_OPS)}")
    if world_size() > 1:
        dist.all_reduce(tensor, getattr(dist.ReduceOp, _OPS[kind]), _group(groups))
    return tensor if scale == 1 else tensor.mul_(scale)


class _Reduced(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, kind: str, scale: float, groups: Groups) -> Tensor:
        context.arguments = kind, scale, groups
        return _reduce(kind, tensor.clone(memory_format=torch.contiguous_format), scale, groups)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        if context.arguments[0] != "sum":
            raise NotImplementedError("on tpu, only a sum over ranks has a gradient")
        return _Reduced.apply(gradients[0], *context.arguments), None, None, None


def all_reduce(
    reduce_type: str,
    inputs: Tensor | Sequence[Tensor],
    scale: float = 1.0,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Any:
    """A single tensor gives a new one, and those of a list are reduced in place."""
    if isinstance(inputs, Tensor):
        return _Reduced.apply(inputs, reduce_type, scale, groups)
    with torch.no_grad():
        for tensor in inputs:
            _reduce(reduce_type, tensor, scale, groups)
    return inputs


def _delivered(result: Tensor, output: Tensor | None) -> Tensor:
    return result if output is None else output.copy_(result)


def all_gather(
    value: Tensor,
    dim: int = 0,
    groups: Groups = None,
    output: Tensor | None = None,
    pin_layout: bool = True,
) -> Tensor:
    parts = [torch.atleast_1d(value.detach()).contiguous()]
    if world_size() > 1:
        own, group = parts[0], _group(groups)
        parts = [torch.empty_like(own) for _ in range(group.size())]
        dist.all_gather(parts, own, group)
    return _delivered(torch.cat(parts, dim), output)


def _shares(value: Tensor, dim: int, count: int) -> list[Tensor]:
    if value.size(dim) % count:
        raise ValueError(f"a dimension of size {value.size(dim)} cannot be split {count} ways")
    return [part.contiguous() for part in value.detach().tensor_split(count, dim)]


def reduce_scatter(
    reduce_type: str,
    input: Tensor,
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: Groups = None,
    output: Tensor | None = None,
    pin_layout: bool = True,
) -> Tensor:
    parts = _shares(input, scatter_dim, shard_count)
    result = parts[0].clone()
    if world_size() > 1:
        op = getattr(dist.ReduceOp, _OPS[reduce_type])
        dist.reduce_scatter(result, parts, op, _group(groups))
    return _delivered(result if scale == 1 else result * scale, output)


def all_to_all(
    value: Tensor,
    split_dimension: int,
    concat_dimension: int,
    split_count: int,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Tensor:
    sent = received = torch.stack(_shares(value, split_dimension, split_count))
    if world_size() > 1:
        dist.all_to_all_single(received := torch.empty_like(sent), sent, group=_group(groups))
    return torch.cat(received.unbind(), concat_dimension)


def collective_broadcast(
    tensors: Sequence[Tensor], root_ordinal: int = 0, groups: Groups = None, pin_layout: bool = True
) -> None:
    for tensor in tensors if world_size() > 1 else ():
        dist.broadcast(tensor.detach(), root_ordinal, _group(groups))


def _from_all_ranks(value: Any) -> list[Any]:
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value, _group())
    return values


def rendezvous(tag: str, payload: bytes = b"", replicas: Sequence[int] = ()) -> list[bytes]:
    """Wait for all ranks, and return the payload of each."""
    return _from_all_ranks(payload)


def mesh_reduce(tag: str, data: Any, reduce_fn: Callable[[list[Any]], Any]) -> Any:
    return reduce_fn(_from_all_ranks(on_host(data)))


def on_host(data: Any) -> Any:
    return torch.utils._pytree.tree_map_only(Tensor, lambda x: x.detach().cpu(), data)
