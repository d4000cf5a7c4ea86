"""Divides a jaxpr for a mesh into the stretches that one device can run, and what lies between."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax._src.config import pallas_tpu_interpret_mode_context_manager
from jax.extend import core

# These need other ranks, or this one's place among them.
EXCHANGES = {
    "psum",
    "pmax",
    "pmin",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "ppermute",
    "axis_index",
}
# These only call the jaxpr that they hold, and those below only mark their operands.
CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat", "remat2"}
_MARKS = {"pvary", "sharding_constraint", "reshard"}


def name_of(equation: Any) -> str:
    return str(equation.primitive.name).removesuffix("_invariant")


def jaxprs_in(equation: Any) -> list[Any]:
    return list(core.jaxprs_in_params(equation.params))


def _needs_ranks(equation: Any) -> bool:
    inner = (each for jaxpr in jaxprs_in(equation) for each in jaxpr.eqns)
    return name_of(equation) in {*EXCHANGES, "shard_map"} or any(map(_needs_ranks, inner))


def _run_plainly(equations: Sequence[Any], values: dict[Any, Any]) -> None:
    """Arrays lose here what JAX knew of the mesh, which a call's jaxpr would still ask of them."""
    for equation in equations:
        operands = [_read(values, each) for each in equation.invars]
        if name_of(equation) in _MARKS:
            results = operands
        elif name_of(equation) in CALLS:
            results = _call_plainly(jaxprs_in(equation)[0], *operands)
        else:
            params = equation.params
            if name_of(equation) in ("scan", "while", "cond"):
                params = {name: _traced_plainly(each) for name, each in params.items()}
            elif name_of(equation) == "pallas_call":
                # The same trace is exported for this backend and for a TPU.
                params = params | {"interpret": pallas_tpu_interpret_mode_context_manager.value}
            unsharded = dict.fromkeys({"sharding", "out_sharding"} & params.keys())
            results = equation.primitive.bind(*operands, **params | unsharded)
        values.update(zip(equation.outvars, jax.tree.leaves(results), strict=True))


def _call_plainly(jaxpr: Any, *arrays: Any) -> list[Any]:
    _run_plainly(jaxpr.eqns, values := dict(zip(jaxpr.invars, arrays, strict=True)))
    return [_read(values, each) for each in jaxpr.outvars]


def _traced_plainly(param: Any) -> Any:
    """Return the parameter of a loop or a branch, with any jaxprs in it traced anew."""
    if type(param) is tuple:
        return tuple(map(_traced_plainly, param))
    if not hasattr(param, "in_avals"):
        return param
    arrays = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in param.in_avals]
    return jax.make_jaxpr(functools.partial(_call_plainly, param.jaxpr))(*arrays)


def _read(values: dict[Any, Any], atom: Any) -> Any:
    return atom.val if isinstance(atom, core.Literal) else values[atom]


@dataclass(frozen=True, eq=False)
class Stretch:
    """Equations that need no other rank, as a function."""

    equations: list[Any]
    inputs: list[Any]
    outputs: list[Any]

    def __call__(self, *arrays: Any) -> list[Any]:
        _run_plainly(self.equations, values := dict(zip(self.inputs, arrays, strict=False)))
        return [values[each] for each in self.outputs]


@functools.lru_cache(512)
def parts_of(jaxpr: Any) -> list[Any]:
    """Return the jaxpr's stretches, and its other equations between them."""
    parts: list[Any] = []
    done = 0
    for needs_ranks, run in itertools.groupby(jaxpr.eqns, _needs_ranks):
        done += len(equations := list(run))
        made = [each for equation in equations for each in equation.outvars]
        later = [each for equation in jaxpr.eqns[done:] for each in equation.invars]
        taken, needed = (
            dict.fromkeys(each for each in atoms if isinstance(each, core.Var))
            for atoms in ([x for e in equations for x in e.invars], [*later, *jaxpr.outvars])
        )
        outputs = [each for each in made if each in needed]
        stretch = Stretch(equations, [*taken.keys() - made], outputs)
        stretch.inputs.sort(key=list(taken).index)
        parts += equations if needs_ranks else [stretch] * bool(outputs)
    return parts


def spec_of(jaxpr: Any, result: Any) -> Any:
    """Return how the `shard_map` that makes a result splits it, if one does."""
    for equation in jaxpr.eqns:
        for place in (i for i, each in enumerate(equation.outvars) if each is result):
            if name_of(equation) == "shard_map":
                return equation.params["out_specs"][place]
            if name_of(equation) in CALLS:
                return spec_of(inner := jaxprs_in(equation)[0], inner.outvars[place])
    return None
