"""What a correct device may do differently from the CPU, and a mode that does so at random.

An op is exact unless it is listed here. The freedom of one op is small and easy to state. How much
later ops amplify it is not, so we find that out by running the whole program in this mode.
"""

import math
import os
import random
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


# These keep every bit of what they move, even of a NaN or a denormal.
MOVES = _ops("""
    clone copy _to_copy cat stack flip roll repeat tril triu constant_pad_nd index index_select
    gather scatter embedding where masked_fill index_fill index_put _unsafe_view slice_backward
    select_backward diagonal_backward
""")
# The result of these may be off in its last places.
APPROXIMATIONS = _ops("""
    exp exp2 expm1 log log2 log1p sqrt rsqrt pow sin cos tanh sigmoid erf atan atan2 gelu silu
    _softmax _log_softmax logsumexp linspace
""")
# These round several times, in any order. That is as if each operand were off in its last places.
ACCUMULATIONS = _ops("""
    sum mean var cumsum mm bmm mv dot addmm addmv addcmul addcdiv lerp index_add scatter_add
    scatter_reduce embedding_dense_backward unfold_backward tanh_backward sigmoid_backward
    gelu_backward silu_backward _softmax_backward_data _log_softmax_backward_data
""")
# These choose among values that compare equal, as 0, -0 and a flushed denormal do.
CHOICES = _ops("maximum minimum fmax fmin max min amax amin clamp clamp_min clamp_max relu topk")
# In a 16-bit dtype, the CPU takes a lone factor or divisor as a float32. Whether it sees one as
# such depends on its strides and on the overload, so these may round it first or not.
WIDENED = _ops("mul div floor_divide")
# These only compare or choose, and so see the denormals of operands that need no conversion.
COMPARISONS = _ops("""
    eq ne lt le gt ge maximum minimum fmax fmin max min amax amin argmax argmin clamp clamp_min
    clamp_max relu topk sort any all logical_and logical_or logical_xor logical_not
""")

# A sum that takes its terms in turn rounds once for each, and the errors add up as a random walk.
LONG_SUMS = _ops("sum mean var")

# Some approximations end in a subtraction, so their error is relative to its terms. These give the
# size of those terms, from the arguments and the result.
CANCELLED: dict[str, Callable[[Any, torch.Tensor], torch.Tensor | float]] = {
    "_log_softmax": lambda args, result: 1.0,
    "logsumexp": lambda args, result: 1.0 + result.abs(),
    "linspace": lambda args, result: max(abs(float(end)) for end in args[:2]),
    "gelu": lambda args, result: args[0].abs() * (args[0].abs() < 10),
    "gelu_backward": lambda args, result: args[0].abs() * (args[1].abs() < 10),
}

BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class UndefinedError(Exception):
    """The program does something for which PyTorch defines no result."""


def _name(op: OpOverload) -> str:
    return str(op.overloadpacket.__name__).removeprefix("_foreach_").rstrip("_")


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _map_floats(function: Callable[[torch.Tensor], torch.Tensor], tree: Any) -> Any:
    """Map the floats, and copy the other tensors, so that an op can write to the result."""
    return tree_map_only(
        torch.Tensor, lambda x: function(x) if x.is_floating_point() else x.clone(), tree
    )


def _call(op: OpOverload, arguments: Any) -> list[torch.Tensor]:
    """Return the tensors that the op makes or writes. An in-place foreach op returns nothing."""
    args, kwargs = arguments
    result = op(*args, **kwargs)
    return _tensors(args[0] if result is None else result)


def _is_accumulation(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if name in ("add", "sub", "rsub"):
        return bool(kwargs.get("alpha", args[2] if len(args) > 2 else 1) != 1)
    return name in ACCUMULATIONS or (name in ("index_put", "_index_put_impl") and any(args[3:4]))


def _narrow_dtype(args: Any, outputs: list[torch.Tensor]) -> torch.dtype | None:
    """Return the 16-bit dtype that a binary op computes in, if any. `out=` may have another."""
    dtypes = [output.dtype for output in outputs]
    if not isinstance(args[0], list):
        common = torch.result_type(*args[:2])
        dtypes = [common] if common.is_floating_point else dtypes
    return next((dtype for dtype in dtypes if dtype in (torch.bfloat16, torch.float16)), None)


def _flushed(x: torch.Tensor) -> torch.Tensor:
    # Arithmetic on float16 is done in float32, where none of its values is denormal.
    if x.dtype == torch.float16 or not x.is_floating_point():
        return x.clone()
    return torch.where(x.abs() < torch.finfo(x.dtype).tiny, x * 0, x)


def _sees_denormals(name: str, arguments: Any) -> bool:
    dtypes = {x.dtype for x in _tensors(arguments) if x.is_floating_point()}
    # A TPU's float64 has no denormals, and nor have its forms.
    exact = [{torch.float32}, {torch.bfloat16}]
    if os.environ.get("TORCH_TPU_FORMS", "").strip().lower() != "tpu":
        exact.append({torch.float64})
    numbers = [x for x in tree_leaves(arguments) if isinstance(x, float)]
    return name in COMPARISONS and dtypes in exact and not any(0 < abs(x) < 1e-37 for x in numbers)


def _check_cast(source: torch.Tensor, dtype: torch.dtype) -> None:
    if source.is_floating_point() and not dtype.is_floating_point and dtype != torch.bool:
        limits, wide = torch.iinfo(dtype), source.double()
        if not ((wide > limits.min - 1.0) & (wide < limits.max + 1.0)).all():
            raise UndefinedError("a float does not fit the integer that it is cast to")


def _check_arguments(name: str, args: Any, kwargs: dict[str, Any]) -> None:
    if name == "copy":
        _check_cast(args[1], args[0].dtype)
    if name in ("_to_copy", "sum") and kwargs.get("dtype"):
        _check_cast(args[0], kwargs["dtype"])
    if name == "cumsum" and "out" in kwargs:
        _check_cast(args[0], kwargs["out"].dtype)
    # The CPU skips such a product in float32, but not in bfloat16.
    is_skipped = name == "addmm" and kwargs.get("alpha") == 0
    if is_skipped and not (args[1].abs() @ args[2].abs()).isfinite().all():
        raise UndefinedError("a product that is not finite is scaled by zero")
    if name == "addmm" and math.isnan(kwargs.get("alpha", 1)):
        raise UndefinedError("the CPU's BLAS may drop a product that is scaled by NaN")
    # The CPU's vector code gives NaN for these, and its scalar code the true remainder.
    if name in ("fmod", "remainder") or _is_floor_division(name, kwargs):
        x, y = (torch.as_tensor(operand, dtype=torch.float64) for operand in args[:2])
        is_double = torch.result_type(*args[:2]) == torch.float64
        if (((x / y).abs() > (1e300 if is_double else 1e38)) & x.isfinite() & (y != 0)).any():
            raise UndefinedError("the quotient behind a remainder overflows")


def _is_floor_division(name: str, kwargs: dict[str, Any]) -> bool:
    return name == "floor_divide" or kwargs.get("rounding_mode") == "floor"


class Defined(TorchDispatchMode):
    """Runs ops as they are, and raises UndefinedError where any result would be right."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        composite = torch.DispatchKey.CompositeImplicitAutograd
        if op.has_kernel_for_dispatch_key(composite):
            # In inference mode these arrive whole, and we know only the ops that they are made of.
            with self:
                return op._op_dk(composite, *args, **kwargs)
        if _name(op) == "gelu" and torch._C._get_mkldnn_enabled():
            # On some processors oneDNN's overflows for a huge operand. PyTorch's own does not.
            with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
                return self.__torch_dispatch__(op, types, args, kwargs)
        if op.is_view or _name(op) == "_local_scalar_dense":
            return op(*args, **kwargs)
        _check_arguments(_name(op), args, kwargs)
        before = _map_floats(torch.clone, (args, kwargs))
        result = op(*args, **kwargs)
        outputs = _tensors(args[0] if result is None else result)
        if op._schema.is_mutable:
            if "out" in kwargs and kwargs["out"].shape != before[1]["out"].shape:
                self.check_resized(kwargs["out"], _tensors(args))
            self.check_overlap(op, before, outputs)
        self.disturb(op, before, outputs)
        return result

    def check_resized(self, out: torch.Tensor, operands: list[torch.Tensor]) -> None:
        if any(out.untyped_storage() is operand.untyped_storage() for operand in operands):
            raise UndefinedError("the memory of an operand is resized to hold the result")

    def check_overlap(self, op: OpOverload, before: Any, outputs: list[torch.Tensor]) -> None:
        """PyTorch refuses only some writes to memory that the op also reads, or writes twice."""
        if op.overloadpacket.__name__.startswith("_foreach_"):
            return
        for ours, apart in zip(outputs, _call(op, _map_floats(torch.clone, before)), strict=True):
            if not torch.allclose(ours.double(), apart.double(), 1e-5, 0, equal_nan=True):
                raise UndefinedError("the result depends on the order of overlapping writes")

    def disturb(self, op: OpOverload, before: Any, outputs: list[torch.Tensor]) -> None:
        pass


class Latitude(Defined):
    """Makes the CPU another correct device, which is a different one for each seed."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.choices = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.flush_rate = (1.0, 0.5, 1.0, 0.0)[seed % 4]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Flushing changes the size of this result, so it cannot be applied afterwards.
        if _name(op) == "nonzero":
            return op(_flushed(args[0]) if self.choices.random() < self.flush_rate else args[0])
        return super().__torch_dispatch__(op, types, args, kwargs)

    def disturb(self, op: OpOverload, before: Any, outputs: list[torch.Tensor]) -> None:
        name = _name(op)
        accumulates = _is_accumulation(name, *before)
        floats = {x.dtype for x in _tensors(before) if x.is_floating_point()}
        converts = any(floats - {output.dtype} for output in outputs)
        # The CPU scatters 16-bit floats by way of float32, so its NaNs are no measure of ours.
        converts = converts or (name == "scatter" and outputs[0].itemsize == 2)
        if name.startswith(("empty", "new_empty", "lift_fresh", "resize")) or (
            name in MOVES and not accumulates and not converts
        ):
            return
        flushes = self.choices.random() < self.flush_rate and not _sees_denormals(name, before)
        operands = _map_floats(_flushed if flushes else torch.clone, before)
        if accumulates:
            operands = _map_floats(self.nudged, operands)
        narrow = _narrow_dtype(before[0], outputs) if name in WIDENED else None
        if narrow and self.choices.random() < 0.5:
            operands = self.widened(narrow, operands)
        torch.set_flush_denormal(flushes)
        try:
            values = _call(op, operands)
        finally:
            torch.set_flush_denormal(False)
        if accumulates:
            values = self.overflowed(op, before, values)
        if name == "gelu_backward":
            values = [self.with_infinite_gradients(op, before, values[0])]
        for output, value in zip(outputs, values, strict=True):
            value = value.to(narrow or output.dtype).to(output.dtype)
            if value.is_floating_point():
                if accumulates or name in APPROXIMATIONS:
                    terms = CANCELLED[name](before[0], value) if name in CANCELLED else 0.0
                    if name in LONG_SUMS and value.itemsize > 2 and value.numel():
                        count = before[0][0].numel() // value.numel()
                        terms = value.abs() * max(math.sqrt(count) / 4 - 1, 0)
                    value = self.cancelled(self.nudged(value, terms), output)
                if accumulates or name in CHOICES or name in CANCELLED:
                    value = torch.where((value == 0) & self.coins(value), -value, value)
                value = self.with_any_nan(_flushed(value) if flushes else value)
                if flushes and (name in CHOICES or name == "sort"):
                    value = self.with_denormals_of(before[0][0], value)
            # An op such as fill_ may write to an expanded tensor, but copy_ may not.
            first = tuple(slice(None if stride else 1) for stride in output.stride())
            output[first].copy_(value[first])

    def uniform(self, like: torch.Tensor) -> torch.Tensor:
        return torch.rand(like.shape, generator=self.generator, dtype=torch.float64)

    def coins(self, like: torch.Tensor) -> torch.Tensor:
        return self.uniform(like) < 0.5

    def nudged(self, x: torch.Tensor, terms: torch.Tensor | float = 0.0) -> torch.Tensor:
        """Move each value by a few units in the last place. Zeros and infinities stay."""
        limits, wide = torch.finfo(x.dtype), x.double()
        # The 16-bit dtypes are computed in float32, so little but the last rounding shows.
        places = (4 if x.itemsize > 2 else 1) * self.choices.choice((0, 0.3, 1, 1))
        size = wide.abs().clamp(min=limits.tiny) * (wide != 0) + terms
        moved = wide + size * limits.eps * places * (2 * self.uniform(x) - 1)
        return torch.where(size.isfinite() & (size > 0), moved.to(x.dtype), x)

    def overflowed(
        self, op: OpOverload, before: Any, values: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        """Where the terms are large enough to overflow, the order decides whether they do."""

        def enlarged(x: torch.Tensor) -> torch.Tensor:
            # One sign for a whole operand stops its terms cancelling. The op may subtract it.
            return x.nan_to_num(0, 0, 0).abs() * self.choices.choice((2, -2))

        sizes = _call(op, _map_floats(enlarged, before))
        if all(size.isfinite().all() for size in sizes):
            return values
        args, kwargs = _map_floats(lambda x: x.to(torch.float64, copy=True), before)
        wides = _call(op, (args, kwargs | ({"dtype": torch.float64} if "dtype" in kwargs else {})))
        others = []
        for value, size, wide in zip(values, sizes, wides, strict=True):
            specials = [torch.tensor(x) for x in (torch.inf, -torch.inf, torch.nan)]
            other = self.choices.choice([value, wide, *specials])
            others.append(torch.where(size.isfinite(), value, other).to(value.dtype))
        return others

    def with_infinite_gradients(
        self, op: OpOverload, before: Any, value: torch.Tensor
    ) -> torch.Tensor:
        """A slope within its error of zero turns an infinite gradient into either one, or NaN."""
        (grad, x), kwargs = before[0][:2], before[1]
        slope = op(torch.ones_like(grad), x, **kwargs)
        disturbed = self.cancelled(self.nudged(slope, 1.0 * (x.abs() < 10)), slope)
        return torch.where(grad.isinf(), grad * disturbed, value)

    def cancelled(self, x: torch.Tensor, plain: torch.Tensor) -> torch.Tensor:
        """A result that is no larger than its error may be zero, which nudges seldom hit."""
        is_noise = ((x - plain).abs() >= plain.abs()) & x.isfinite() & plain.isfinite()
        return torch.where(is_noise & self.coins(x), x * 0, x)

    def widened(self, narrow: torch.dtype, operands: Any) -> Any:
        def widen(x: torch.Tensor) -> torch.Tensor:
            return (x.to(narrow) if self.choices.random() < 0.5 else x).float()

        args, kwargs = operands
        if not _tensors(args):
            args = (torch.tensor(args[0], dtype=torch.float32), *args[1:])
        return tree_map_only(torch.Tensor, widen, (args, kwargs))

    def with_denormals_of(self, operand: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        """A denormal that was chosen because it compared as zero may keep its value."""
        denormals = operand[(operand != 0) & (_flushed(operand) == 0)].tolist()
        if not denormals:
            return x
        return torch.where((x == 0) & self.coins(x), self.choices.choice(denormals), x)

    def with_any_nan(self, x: torch.Tensor) -> torch.Tensor:
        """Arithmetic may give a NaN any sign and payload."""
        bits = BITS[x.itemsize]
        quiet = torch.tensor(torch.nan, dtype=x.dtype).view(bits)
        payload = self.choices.choice([0, 1, torch.iinfo(bits).max])
        other = quiet | payload | self.coins(x).to(bits) * torch.iinfo(bits).min
        return torch.where(x.isnan(), other.view(x.dtype), x)
