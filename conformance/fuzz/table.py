"""What programs are made of. A new op is one row here, and one in `latitude.py` if it is inexact.

A row is an expression with holes, and a hole's name says what fills it:

    a, b, c   any tensor on the device       f, g, h   a float tensor
    m         a bool tensor                  i         a vector of indices
    x, y      a tensor, a Python number or a 0-d tensor on the CPU
    p, q      a Python number or a 0-d tensor on the device
    n, k      a Python number                others    one of their KEYWORDS
"""

import functools
import string
from math import inf, nan

FLOATS = ("float32", "float64", "bfloat16", "float16")
DTYPES = ("float32",) * 10 + FLOATS + ("int64", "int32", "int16", "uint8", "bool")
SIZES = (0, 1, 2, 2, 3, 3, 3, 4, 4, 5, 5, 6, 7, 8, 9, 17, 33)

SPECIAL_FLOATS = (0.0, -0.0, 1.0, -1.0, inf, -inf, nan, 100.0, -100.0, 1e4, -1e9, 1e-8)
EXTREME_FLOATS = (1e20, -1e20, 1e25, 1e30, -1e30, 3e38, 1e-20, 1e-25, 1e-30, -1e-30, 1e-40)
# Seen as floats, the last two are signalling NaNs.
SPECIAL_INTEGERS = (0, 1, -1, 127, 255, 2**24 + 1, 2**31 - 1, 2**53 + 1, 0x7F81, 0x7F800001)
PLAIN_NUMBERS = ("0", "1", "2", "3", "7", "41", "(-1)", "(-2)", "0.5", "0.37", "0.1", "1.0", "2.0")
ODD_NUMBERS = ("0.0", "(-0.0)", "(-1.5)", "True", "300", "1e-20", "1e20", "inf", "(-inf)", "nan")

KEYWORDS = {
    "dim": ("0", "0", "1", "-1", "-1", "-2"),
    "dims": ("0", "1", "-1", "(0, 1)", "(0, -1)", "None"),
    "flag": ("False", "True"),
    "start": ("0", "1", "2", "-1", "-2"),
    "count": ("1", "2", "3", "5"),
    "dtype": tuple(f"torch.{name}" for name in dict.fromkeys(DTYPES)),
    "rounding": ("None", "'floor'", "'trunc'"),
    "sign": ("+", "-", "*", "/"),
    "relation": ("<", "<=", ">", ">=", "==", "!="),
    "bitwise": ("&", "|", "^"),
    "arithmetic": ("add", "sub", "mul", "div"),
    "extreme": ("maximum", "minimum", "fmax", "fmin"),
    "end": ("max", "min"),
    "exact": ("neg", "abs", "sign", "floor", "ceil", "round", "trunc", "reciprocal", "square"),
    "growth": ("exp", "log", "sqrt", "rsqrt"),
    "curve": ("tanh", "sigmoid", "sin", "cos", "erf", "expm1", "log1p", "log2", "exp2", "atan"),
    "test": ("isnan", "isinf", "isfinite", "signbit", "logical_not"),
    "reduction": ("sum", "mean", "amax", "amin"),
    "softmax": ("softmax", "log_softmax"),
    "scatter": ("'sum'", "'amax'", "'amin'"),
}

PLAIN_ARITHMETIC = ("{x} {sign} {y}",)
ARITHMETIC = (
    "{x} // {y}",
    "{x} % {y}",
    "{x} ** {y}",
    "torch.{arithmetic}({x}, {y})",
    "torch.add({x}, {y}, alpha={n})",
    "torch.sub({x}, {y}, alpha={n})",
    "torch.rsub({a}, {x})",
    "torch.div({x}, {y}, rounding_mode={rounding})",
    "torch.fmod({a}, {x})",
    "torch.{extreme}({a}, {b})",
    "torch.copysign({a}, {x})",
    "torch.atan2({f}, {g})",
    "torch.addcmul({a}, {b}, {c}, value={n})",
    "torch.addcdiv({f}, {g}, {h}, value={n})",
    "torch.lerp({f}, {g}, {p})",
    "{a}.clamp({p}, {q})",
    "{a}.clamp({end}={n})",
)
UNARY = (
    "{a}.{exact}()",
    "{a}.{exact}()",
    "{a}.{growth}()",
    "{a}.{growth}()",
    "{a}.{growth}()",
    "{a}.{curve}()",
    "{a}.{curve}()",
    "{a}.relu()",
    "{a}.nan_to_num({n})",
    "F.gelu({f})",
    "F.silu({f})",
    "F.leaky_relu({f}, {n})",
)
LOGIC = (
    "{x} {relation} {y}",
    "{x} {relation} {y}",
    "{x} {bitwise} {y}",
    "{a}.{test}()",
    "torch.where({m}, {x}, {y})",
    "torch.where({m}, {x}, {y})",
    "{a}.masked_fill({m}, {p})",
)
REDUCTIONS = (
    "{a}.{reduction}()",
    "{a}.{reduction}({dims}, keepdim={flag})",
    "{a} - {a}.{reduction}({dim}, keepdim=True)",
    "{a}.sum({dim}, dtype={dtype})",
    "{a}.{end}()",
    "{a}.{end}({dim}, keepdim={flag}).values",
    "{a}.arg{end}({dim}, keepdim={flag})",
    "{a}.any({dim})",
    "{a}.all()",
    "{a}.count_nonzero({dim})",
    "{a}.cumsum({dim})",
    "{f}.var({dims}, correction=0, keepdim={flag})",
    "{f}.logsumexp({dim}, keepdim={flag})",
    "{f}.{softmax}({dim})",
    "{f}.{softmax}({dim})",
    "{a}.sort(dim={dim}, descending={flag}, stable=True).values",
    "{a}.argsort(dim={dim}, descending={flag}, stable=True)",
    # Which of tied values is chosen is free, so neither the indices nor the gradient is checked.
    "{a}.detach().topk({count}, {dim}, largest={flag}).values",
)
PRODUCTS = (
    "{a} @ {b}",
    "{a} @ {b}.mT",
    "{a}.mT @ {b}",
    "F.linear({f}, {g})",
    "torch.addmm({f}.sum(), {g}, {h}.mT, beta={n}, alpha={k})",
)
VIEWS = (
    "{a}.transpose(0, {dim})",
    "{a}.select({dim}, {start})",
    "{a}[{start}:]",
    "{a}[..., :{start}]",
    "{a}[..., {start}::{count}]",
    "{a}.unsqueeze({dim})",
    "{a}.flatten()",
    "{a}.reshape({a}.shape[::-1])",
    "{a}.expand({count}, *{a}.shape)",
    "{a}.diagonal({start})",
    "{a}.chunk(2, {dim})[{start}]",
    "{a}.unfold({dim}, 2, {count})",
    "{a}.view({dtype})",
    "{a}.detach()",
    "{a}.contiguous()",
)
WRITES = (
    "{a}.{arithmetic}_({x})",
    "{a}.{arithmetic}_({x})",
    "{a}[{start}:].{arithmetic}_({p})",
    "{a}.select({dim}, {start}).{arithmetic}_({p})",
    "{a}.add_({x}, alpha={n})",
    "{a}.{exact}_()",
    "{a}.{growth}_()",
    "{a}.clamp_({end}={n})",
    "{a}.copy_({b})",
    "{a}.select({dim}, {start}).copy_({b}.select({dim}, 0))",
    "{a}.fill_({p})",
    "{a}[..., {start}::{count}].fill_({p})",
    "{a}.zero_()",
    "{a}.masked_fill_({m}, {p})",
    "{a}.index_fill_({dim}, {i}, {p})",
    "{a}.index_put_(({i},), {b}[{i}], accumulate={flag})",
    "torch.{arithmetic}({x}, {y}, out={c})",
    "torch.where({m}, {a}, {b}, out={c})",
    "torch.cumsum({a}, {dim}, out={c})",
)
MOVES = (
    "torch.cat([{a}, {b}], {dim})",
    "torch.stack([{a}, {b}], {dim})",
    "{a}.clone()",
    "{a}.flip({dim})",
    "{a}.roll({start}, {dim})",
    "{a}.repeat({count}, 1, 1)",
    "{a}.tril({start})",
    "F.pad({a}, ({start}, {count}), value={n})",
    "{a}[{i}]",
    "{a}[..., {i}]",
    "{a}[{m}]",
    "{a}.nonzero()",
    "{a}.index_select({dim}, {i})",
    "{a}.gather({dim}, {b}.argsort(dim={dim}, stable=True))",
    "{a}.scatter({dim}, {c}.argsort(dim={dim}, stable=True), {b})",
    "{a}.scatter_reduce({dim}, {m}.long(), {b}, {scatter}, include_self={flag})",
    "{a}.index_add({dim}, {i}, {b}.index_select({dim}, {i}), alpha={n})",
    "F.embedding({i}, {f})",
)
CASTS = (
    "{a}.to({dtype})",
    "{a}.to({dtype})",
    "{a}.to({dtype}).to({a}.dtype)",
    # These two read a value, and so cut the program.
    "{a}.to('cpu', copy=True).to(device)",
    "{a} {sign} {b}.flatten()[{start}].item()",
)
FOREACH = (
    "torch._foreach_{arithmetic}([{a}, {b}], {p})[{start}]",
    "torch._foreach_{arithmetic}([{a}, {b}], [{n}, {k}])[{start}]",
    "torch._foreach_{arithmetic}([{a}, {b}], [{b}, {c}])[{start}]",
    "torch._foreach_{growth}([{a}, {b}])[{start}]",
    "(torch._foreach_{arithmetic}_([{a}, {b}], {p}), {a})[1]",
    "(torch._foreach_add_([{a}, {b}], [{c}, {c}], alpha={n}), {a})[1]",
    "(torch._foreach_addcmul_([{f}], [{g}], [{h}], {n}), {f})[1]",
    "(torch._foreach_lerp_([{f}], [{g}], {n}), {f})[1]",
)
FACTORIES = (
    "torch.linspace({p}, {q}, {count}, device=device)",
    "torch.linspace({p}, {q}, {a}.size({dim}), device=device)",
    "torch.arange({a}.size({dim}), dtype={dtype}, device=device)",
    "torch.arange({start}, 9, {count}, device=device)",
    "torch.full({a}.shape, {p}, device=device)",
    "torch.full_like({a}, {n}, dtype={dtype})",
    "torch.tensor({n}, device=device)",
)

FAMILIES = {
    PLAIN_ARITHMETIC: 26,
    ARITHMETIC: 10,
    UNARY: 11,
    LOGIC: 6,
    REDUCTIONS: 9,
    PRODUCTS: 4,
    VIEWS: 8,
    WRITES: 10,
    MOVES: 7,
    CASTS: 3,
    FOREACH: 3,
    FACTORIES: 3,
}

PADDED = "torch.tpu.padding(torch.tpu.Padding.FORCE)"
POISONED = "torch.tpu.padding(torch.tpu.Padding.POISON)"
GRAD_MODES = ("torch.no_grad()", "torch.inference_mode()")
PROGRAM_MODES = (
    *GRAD_MODES,
    PADDED,
    "default_dtype(torch.float64)",
    "default_dtype(torch.bfloat16)",
    "torch.tpu.set_eager_mode(torch.tpu.EagerMode.DEFER_NEVER)",
)
# The device autocasts by CUDA's lists of ops, which agree with the CPU's for these rows.
AUTOCAST_ROWS = PRODUCTS[:-1]
AUTOCAST_MODES = ("torch.autocast(device, torch.bfloat16)", "torch.autocast(device, torch.float16)")


@functools.cache
def holes(template: str) -> tuple[str, ...]:
    return tuple(
        dict.fromkeys(name for _, name, _, _ in string.Formatter().parse(template) if name)
    )
