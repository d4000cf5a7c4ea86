"""`torch.tpu.pallas`: JAX functions, with or without Pallas kernels, as PyTorch ops."""

import functools
import importlib
import inspect
import operator
import pickle
import types
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._library.custom_ops import CustomOpDef
from torch.utils import _pytree as pytree

from torchtpu import _decompositions

__all__ = ["jax_op"]

_EXPORTED = "torchtpu::exported"
_SYMBOLIC: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


@functools.cache
def _exports() -> Any:
    try:
        return importlib.import_module("torchtpu._exports")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{error}: install torchtpu-go with the extra [pallas]") from None


def _for_torch(annotation: Any) -> Any:
    """Return an annotation with each jax.Array in it replaced by Tensor."""
    if annotation is _exports().jax.Array:
        return Tensor
    origin, items = typing.get_origin(annotation), map(_for_torch, typing.get_args(annotation))
    if origin in (typing.Union, types.UnionType):
        return functools.reduce(operator.or_, items)
    return origin[tuple(items)] if origin else annotation


def _signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """What a partial function has bound by name is no argument of the op."""
    given, bound = inspect.signature(function, eval_str=True), getattr(function, "keywords", {})
    parameters = [each for each in given.parameters.values() if each.name not in bound]
    return inspect.Signature(
        [each.replace(annotation=_for_torch(each.annotation)) for each in parameters],
        return_annotation=_for_torch(given.return_annotation),
    )


class _Place(int):
    """It stands for a tensor among arguments that may be numbers too."""


class _Call:
    """The arguments of one call. Its tensors become arrays, and all else is fixed in the export."""

    def __init__(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        leaves, self.structure = pytree.tree_flatten((arguments, named))
        self.tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        self.fixed = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def places_in(self, positions: Sequence[int]) -> tuple[int, ...]:
        """Return the places among the tensors of those in some positional arguments."""
        arguments, _ = self.with_tensors([_Place(i) for i in range(len(self.tensors))])
        leaves = pytree.tree_leaves([each for i, each in enumerate(arguments) if i in positions])
        return tuple(int(leaf) for leaf in leaves if isinstance(leaf, _Place))

    def with_tensors(self, tensors: Sequence[Any]) -> Any:
        return _filled(self.structure, self.fixed, tensors)


def _filled(structure: pytree.TreeSpec, fixed: list[Any], tensors: Sequence[Any]) -> Any:
    rest = iter(tensors)
    leaves = [next(rest) if leaf is Tensor else leaf for leaf in fixed]
    return pytree.tree_unflatten(leaves, structure)


def _plain(leaf: Any) -> Any:
    """Under torch.compile a number may be symbolic. JAX needs its value, so that is guarded."""
    return _SYMBOLIC[type(leaf)](leaf) if type(leaf) in _SYMBOLIC else leaf


@dataclass(frozen=True)
class _Bound:
    """A function of arrays alone, with its other arguments fixed."""

    function: Callable[..., Any]
    structure: pytree.TreeSpec
    fixed: bytes
    """They are pickled, since 1, 1.0 and True are equal as keys, and so are 0.0 and -0.0."""

    def __call__(self, *arrays: Any) -> list[Any]:
        arguments, named = _filled(self.structure, pickle.loads(self.fixed), arrays)
        return pytree.tree_leaves(self.function(*arguments, **named))


@dataclass(frozen=True)
class _Mesh:
    """The specs are those of the positional arguments, and of the results."""

    mesh: Any
    inputs: Sequence[Any]
    outputs: Sequence[Any] | None

    def sharding_of(self, call: _Call) -> Any:
        specs = [None] * len(call.tensors)
        for position, spec in enumerate(self.inputs):
            for place in call.places_in([position]):
                specs[place] = spec
        outputs = None if self.outputs is None else tuple(self.outputs)
        return importlib.import_module("torchtpu._meshes").Sharding(
            self.mesh, tuple(specs), outputs
        )


class JaxOp:
    """The kernels behind an op, and behind a second one for its gradient."""

    def __init__(
        self, name: str, function: Callable[..., Any], donated: Sequence[int], mesh: "_Mesh | None"
    ) -> None:
        self.mesh = mesh
        self.name, self.signature, self.donated = name, _signature_of(function), donated
        if wrong := set(donated) - set(range(len(self.signature.parameters))):
            raise ValueError(f"donate_argnums has {wrong.pop()}, which is no argument of {name}")
        # A user's callable need not be hashable, and this always is.
        self.function = functools.partial(function)

    def run(self, call: _Call, wanted: list[int] | None, more: list[Tensor], fake: bool) -> Any:
        """With some tensors wanted, return their gradients, given more that are the results'."""
        tensors = call.tensors + more
        if not fake and (devices := {tensor.device.type for tensor in tensors} - {"tpu"}):
            raise RuntimeError(f"{self.name} takes tensors on tpu, but got one on {devices.pop()}")
        function = _Bound(
            self.function, call.structure, pickle.dumps(list(map(_plain, call.fixed)))
        )
        if wanted is not None:
            function = _exports().Gradient(function, len(call.tensors), tuple(wanted))
        if self.mesh:
            return self.mesh.sharding_of(call).run(self.name, function, tensors, is_fake=fake)
        donated = call.places_in(self.donated) if self.donated and wanted is None else ()
        return _exports().run(self.name, function, tensors, donated, is_fake=fake)

    def forward(self, fake: bool, /, *arguments: Any, **named: Any) -> Any:
        results = self.run(_Call(arguments, named), None, [], fake)
        declared = self.signature.return_annotation
        if typing.get_origin(declared) is list:
            return results
        if len(results) != (count := len(typing.get_args(declared)) or 1):
            raise TypeError(
                f"{self.name} is annotated with {count} results, but gave {len(results)}"
            )
        return results[0] if declared is Tensor else tuple(results)

    def gradient(
        self, fake: bool, grads: list[Tensor], wanted: list[int], /, *arguments: Any, **named: Any
    ) -> Any:
        return self.run(_Call(arguments, named), list(wanted), list(grads), fake)

    def define(self, name: str, kernel: Any, signature: inspect.Signature) -> CustomOpDef:
        def real(*arguments: Any, **named: Any) -> Any:
            return kernel(False, *arguments, **named)

        real.__signature__ = signature  # type: ignore[attr-defined]
        op = torch.library.custom_op(name, real, mutates_args=())
        op.register_fake(functools.partial(kernel, True))
        # A collective cannot be traced on stand-ins.
        if not self.mesh:
            _decompositions.TRACEABLE.add(name)
        return op

    def register(self) -> CustomOpDef:
        op = self.define(self.name, self.forward, self.signature)
        own = [
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=kind)
            for name, kind in (("results_grads", list[Tensor]), ("wanted_grads", list[int]))
        ]
        parameters = [*own, *self.signature.parameters.values()]
        signature = inspect.Signature(parameters, return_annotation=list[Tensor])
        gradient = self.define(f"{self.name}_jax_vjp", self.gradient, signature)

        def remember(ctx: Any, inputs: Any, output: Any, keyword_only_inputs: Any = None) -> None:
            ctx.call = _Call(inputs, keyword_only_inputs or {})
            ctx.wanted = [i for i, tensor in enumerate(ctx.call.tensors) if tensor.requires_grad]
            ctx.are_inexact = [
                result.is_floating_point() or result.is_complex()
                for result in pytree.tree_leaves(output)
            ]
            ctx.save_for_backward(*ctx.call.tensors)
            ctx.call.tensors = []

        def backward(ctx: Any, *grads: Any) -> Any:
            pairs = zip(pytree.tree_leaves(grads), ctx.are_inexact, strict=True)
            inexact = [grad for grad, is_inexact in pairs if is_inexact]
            arguments, named = ctx.call.with_tensors(ctx.saved_tensors)
            found = dict(
                zip(ctx.wanted, gradient(inexact, ctx.wanted, *arguments, **named), strict=True)
            )
            placed, _ = ctx.call.with_tensors(map(found.get, range(len(ctx.saved_tensors))))
            return tuple(
                grad if pytree.tree_any(torch.is_tensor, given) else None
                for grad, given in zip(placed, arguments, strict=True)
            )

        op.register_autograd(backward, setup_context=remember)
        return op


def jax_op(
    name: str,
    fn: Callable[..., Any] | None = None,
    /,
    *,
    donate_argnums: Sequence[int] | None = None,
    mesh: object = None,
    input_partition_specs: Sequence[object] | None = None,
    output_partition_specs: Sequence[object] | None = None,
) -> Any:
    """Make a JAX function the custom op "namespace::name", as a call or as a decorator.

    Its annotations give the op's schema, with `jax.Array` for a tensor. A result takes the memory
    of an argument in `donate_argnums`, if the script has dropped that argument. With a `mesh`, each
    rank passes and gets its own share of the arrays that the function sees whole.
    """
    if name.count("::") != 1:
        raise ValueError(f'an op is named "namespace::name", and not {name!r}')
    if (mesh is None) != (input_partition_specs is None) or (
        mesh is None and output_partition_specs
    ):
        raise ValueError("a mesh needs input_partition_specs, and all specs need a mesh")
    on = None if mesh is None else _Mesh(mesh, input_partition_specs or (), output_partition_specs)

    def define(function: Callable[..., Any]) -> CustomOpDef:
        return JaxOp(name, function, tuple(donate_argnums or ()), on).register()

    return define if fn is None else define(fn)


def register() -> None:
    torch.library.define(_EXPORTED, "(Tensor[] operands, int number) -> Tensor[]")
