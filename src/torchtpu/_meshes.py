"""Runs this rank's share of a JAX function whose arguments are split over a mesh. It imports JAX.

The function is traced with whole arrays. Within a `shard_map`, the stretches between collectives
are exported as any function is, and the collectives become those of `torch.distributed`, so they
are compared, joined and planned as a script's are. All other work gets whole arrays.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import torch
import torch.distributed as dist
from jax.extend import core
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from _torchtpu_jax.stretches import CALLS, EXCHANGES, Stretch, jaxprs_in, name_of, parts_of, spec_of
from torchtpu import _exports
from torchtpu._exports import Function, Gradient, Layout, Signature

# For each dimension of an array, the mesh's axes that it is split along.
Split = tuple[tuple[str, ...], ...]
_REDUCTIONS = {"psum": dist.ReduceOp.SUM, "pmax": dist.ReduceOp.MAX, "pmin": dist.ReduceOp.MIN}


def _axes(names: Any) -> tuple[str, ...]:
    return () if names is None else (names,) if isinstance(names, str) else tuple(names)


def _split_of(spec: Any, rank: int) -> Split:
    named = tuple(map(_axes, spec or ()))
    return named + ((),) * (rank - len(named))


@functools.cache
def _group_of(_world: object, groups: tuple[tuple[int, ...], ...]) -> Any:
    return dist.new_subgroups_by_enumeration(list(map(list, groups)))[0]


@dataclass(frozen=True)
class _Rank:
    """The ranks fill the mesh in row-major order."""

    name: str
    mesh: dict[str, int]
    anchor: Tensor

    def peers(self, axes: Any) -> tuple[list[int], Any]:
        """Return the ranks that differ from this one only along some axes, and their group."""
        dims = [list(self.mesh).index(axis) for axis in _axes(axes)]
        ranks = np.arange(dist.get_world_size()).reshape(*self.mesh.values())
        rows = np.moveaxis(ranks, dims, range(-len(dims), 0)).reshape(-1, self.count(axes)).tolist()
        group = _group_of(dist.group.WORLD, tuple(map(tuple, rows)))
        return next(row for row in rows if dist.get_rank() in row), group

    def count(self, axes: Any) -> int:
        return math.prod(self.mesh[axis] for axis in _axes(axes))

    def exchange(self, kind: str, x: Tensor, **how: Any) -> Tensor:
        if how.get("axis_index_groups"):
            raise NotImplementedError(f"{self.name}: jax_op takes no axis_index_groups")
        peers, group = self.peers(how.get("axes") or how["axis_name"])
        index, x = peers.index(dist.get_rank()), x.contiguous()

        def by_rank(parts: Sequence[Tensor]) -> list[Tensor]:
            return [parts[peers.index(rank)] for rank in sorted(peers)]

        if kind == "axis_index":
            return x.new_full((), index, dtype=torch.int32)
        if kind in _REDUCTIONS:
            dist.all_reduce(x := x.clone(), _REDUCTIONS[kind], group)
            return x
        if kind == "all_gather":
            dist.all_gather(by_rank(parts := [torch.empty_like(x) for _ in peers]), x, group)
            return (torch.cat if how["tiled"] else torch.stack)(parts, how["all_gather_dimension"])
        if kind == "ppermute":
            received = x.clone() if (index, index) in how["perm"] else torch.zeros_like(x)
            pairs = [(source, target) for source, target in how["perm"] if source != target]
            calls = [dist.P2POp(dist.isend, x, peers[to]) for of, to in pairs if of == index]
            calls += [
                dist.P2POp(dist.irecv, received, peers[of]) for of, to in pairs if to == index
            ]
            for work in dist.batch_isend_irecv(calls) if calls else ():
                work.wait()
            return received
        dim = how["scatter_dimension" if kind == "reduce_scatter" else "split_axis"]
        chunks = [chunk.contiguous() for chunk in x.chunk(len(peers), dim)]
        parts = [torch.empty_like(chunk) for chunk in chunks]
        if kind == "reduce_scatter":
            dist.reduce_scatter(parts[0], by_rank(chunks), group=group)
            return parts[0] if how["tiled"] else parts[0].squeeze(dim)
        dist.all_to_all(by_rank(parts), by_rank(chunks), group)
        return torch.cat(parts, how["concat_axis"])

    def resplit(self, x: Tensor, old: Split, new: Split) -> Tensor:
        if old == new:
            return x
        for dim, axes in enumerate(old):
            if axes:
                how = {"axes": axes, "all_gather_dimension": dim, "tiled": True}
                x = self.exchange("all_gather", x, **how)
        for dim, axes in enumerate(new):
            if axes:
                x = x.chunk(self.count(axes), dim)[self.peers(axes)[0].index(dist.get_rank())]
        return x

    def evaluate(self, jaxpr: Any, given: list[tuple[Tensor, Split]]) -> list[tuple[Tensor, Split]]:
        """Within a `shard_map`, a rank's share counts as a whole array."""
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

        def held(atom: Any) -> tuple[Tensor, Split]:
            if isinstance(atom, core.Literal):
                return self.constant(np.asarray(atom.val, atom.aval.dtype))  # type: ignore[attr-defined]
            return values[atom]

        def split_as(atom: Any, spec: Any = None) -> Tensor:
            return self.resplit(*held(atom), _split_of(spec, atom.aval.ndim))

        for part in parts_of(jaxpr):
            if isinstance(part, Stretch):
                tensors = [*map(split_as, part.inputs)] or [self.anchor]
                results = _exports.run(self.name, part, tensors, (), is_fake=False)
                values.update(zip(part.outputs, map(_whole, results), strict=True))
                continue
            if name_of(part) == "shard_map":
                shares = map(split_as, part.invars, part.params["in_specs"])
                found = self.evaluate(jaxprs_in(part)[0], list(map(_whole, shares)))
                specs = zip(found, part.params["out_specs"], strict=True)
                found = [(x, _split_of(spec, x.ndim)) for (x, _), spec in specs]
            elif name_of(part) in CALLS:
                found = self.evaluate(jaxprs_in(part)[0], list(map(held, part.invars)))
            elif name_of(part) in EXCHANGES:
                operands = [*map(split_as, part.invars)] or [self.anchor]
                found = [_whole(self.exchange(name_of(part), x, **part.params)) for x in operands]
            else:
                raise NotImplementedError(
                    f"{self.name}: jax_op cannot run a collective within {name_of(part)}"
                )
            values.update(zip(part.outvars, found, strict=True))
        return list(map(held, jaxpr.outvars))

    def constant(self, array: Any) -> tuple[Tensor, Split]:
        return _whole(from_dlpack(jax.numpy.asarray(array)).to(self.anchor.device))


def _whole(x: Tensor) -> tuple[Tensor, Split]:
    return x, _split_of(None, x.ndim)


@functools.lru_cache(512)
def _trace(signature: Signature, mesh: Any, specs: tuple[Any, ...]) -> Any:
    with signature.tracing(), jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        placed = [
            _exports.abstract(layout).update(sharding=jax.sharding.NamedSharding(mesh, spec))
            for layout, spec in zip(signature.layouts, specs, strict=True)
        ]
        return jax.make_jaxpr(functools.partial(signature.function))(*placed)


@dataclass(frozen=True)
class Sharding:
    """A mesh, the spec of each of a call's tensors, and perhaps that of each result."""

    mesh: Any
    inputs: tuple[Any, ...]
    outputs: tuple[Any, ...] | None

    def counts(self, spec: Any, rank: int) -> list[int]:
        return [math.prod(self.mesh.shape[axis] for axis in axes) for axes in _split_of(spec, rank)]

    def trace(self, name: str, function: Function, tensors: list[Tensor]) -> tuple[Any, list[Any]]:
        """Return the jaxpr for whole arrays, and the spec of each result."""
        specs = tuple(jax.P(*spec or ()) for spec in self.inputs)
        layouts: list[Layout] = [
            (
                tuple(
                    int(size) * count
                    for size, count in zip(x.shape, self.counts(spec, x.ndim), strict=True)
                ),
                x.dtype,
            )
            for x, spec in zip(tensors, specs, strict=True)
        ]
        traced = _trace(Signature.of(name, function, layouts), self.mesh, specs)
        found = [spec_of(traced.jaxpr, result) for result in traced.jaxpr.outvars]
        if self.outputs is not None and len(self.outputs) != len(found):
            raise ValueError(f"{name} has {len(found)} results, but {len(self.outputs)} specs")
        return traced, list(self.outputs or found)

    def run(
        self, name: str, function: Function, tensors: list[Tensor], *, is_fake: bool
    ) -> list[Tensor]:
        if isinstance(function, Gradient) and len(self.inputs) < len(tensors):
            traced, specs = self.trace(name, function.function, tensors[: function.count])
            pairs = zip(specs, traced.out_avals, strict=True)
            grads = [spec for spec, x in pairs if jax.numpy.issubdtype(x.dtype, jax.numpy.inexact)]
            wanted = tuple(self.inputs[place] for place in function.wanted)
            sharding = Sharding(self.mesh, (*self.inputs, *grads), wanted)
            return sharding.run(name, function, tensors, is_fake=is_fake)
        traced, specs = self.trace(name, function, tensors)
        if is_fake:
            return [
                tensors[0].new_empty(
                    [
                        size // count
                        for size, count in zip(x.shape, self.counts(spec, x.ndim), strict=True)
                    ],
                    dtype=_exports.torch_dtype(x.dtype),
                )
                for x, spec in zip(traced.out_avals, specs, strict=True)
            ]
        if (ranks := dist.get_world_size() if dist.is_initialized() else 0) != self.mesh.size:
            raise RuntimeError(
                f"{name} has a mesh of {self.mesh.size} devices, but the job has {ranks} ranks"
            )
        rank = _Rank(name, dict(self.mesh.shape), tensors[0].new_zeros(()))
        given = [(x, _split_of(spec, x.ndim)) for x, spec in zip(tensors, self.inputs, strict=True)]
        results = rank.evaluate(traced.jaxpr, [*map(rank.constant, traced.consts), *given])
        # A custom op may not return a view of an argument, nor one result twice.
        return [
            rank.resplit(x, split, _split_of(spec, x.ndim)).clone(
                memory_format=torch.contiguous_format
            )
            for (x, split), spec in zip(results, specs, strict=True)
        ]
