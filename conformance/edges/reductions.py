"""Scores every reduction at ten million elements, by its error from float64 against the CPU's.

A case is a function of two arrays, with a layout for them, a kind of data and a dtype. Each layout
is [outer, terms, inner], and the function reduces over the terms.
"""

import argparse
import fnmatch
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves

from conformance.edges.scoring import score, widened

ELEMENTS = 10_000_000

Function = Callable[[Tensor, Tensor], Any]

# These give the outer and the inner size. The terms take what is left.
LAYOUTS = {"whole": (1, 1), "rows": (7, 1), "columns": (1, 7), "middle": (3, 5), "many": (1000, 1)}

# Each is made from uniform numbers in [0, 1). None has a mean of zero: the error of such a sum is
# luck, so the CPU's would be no measure. Equal terms all round the same way, which is the worst.
DATA: dict[str, Callable[[Tensor], Tensor]] = {
    "uniform": lambda u: u,
    "equal": lambda u: torch.full_like(u, 0.1),
    "offset": lambda u: u + 1000,
    "tiny": lambda u: (u - 0.25) * 1e-21,
    "large": lambda u: (u - 0.25) * 1e17,
    "huge": lambda u: (u - 0.25) * 1e30,
}


def with_gradients(function: Function) -> Function:
    """Make a function give its gradient for `x` too."""

    def differentiated(x: Tensor, y: Tensor) -> Any:
        x = x.detach().requires_grad_()
        result = function(x, y)
        return result, torch.autograd.grad(result, x, y if result.shape == y.shape else None)

    return differentiated


def layer(function: Callable[[Tensor, Tensor, Tensor], Tensor], dim: int) -> Function:
    """Make a layer with a weight and a bias along `dim` give its result and all its gradients."""

    def differentiated(x: Tensor, y: Tensor) -> Any:
        leaves = [x.detach(), x.new_ones(x.shape[dim]), x.new_zeros(x.shape[dim])]
        result = function(*(leaf.requires_grad_() for leaf in leaves))
        # This gradient follows the input, so that the weight's does not cancel.
        grad = (x > y).to(x.dtype) + 0.125
        return result, torch.autograd.grad(result, leaves, grad, materialize_grads=True)

    return differentiated


def batch_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.batch_norm(x.permute(1, 2, 0), None, None, weight, bias, training=True)


def running_statistics(x: Tensor, _: Tensor) -> Any:
    mean, variance = x.new_zeros(2, x.shape[0])
    F.batch_norm(x.transpose(0, 1), mean, variance, training=True, momentum=1.0)
    return mean, variance


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.linear(x, weight.diag(), bias)


def convolution(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.conv1d(x.mT, weight.diag()[..., None], bias).mT


def embedding_gradient(x: Tensor, y: Tensor) -> Any:
    table = x.new_zeros(3, x.shape[2]).requires_grad_()
    return torch.autograd.grad(F.embedding(labels(y[..., 0], 3), table), table, x)


def labels(like: Tensor, count: int) -> Tensor:
    return (torch.arange(like.numel(), device=like.device) % count).view(like.shape)


def near_one(x: Tensor) -> Tensor:
    """Return factors whose product stays in range. Both devices round them alike."""
    return (1 + (x.float() - 0.5) * 2**-17).to(x.dtype)


SUMS: dict[str, Function] = {
    "sum": lambda x, _: x.sum(1),
    "sum of all": lambda x, _: x.sum(),
    "sum apart": lambda x, _: x.transpose(0, 1).sum((0, 2)),
    "nansum": lambda x, _: x.nansum(1),
    "mean": lambda x, _: x.mean(1),
    "cumsum": lambda x, _: x.cumsum(1),
    "trapezoid": lambda x, _: torch.trapezoid(x, dim=1),
    "logsumexp": lambda x, _: x.logsumexp(1),
    "logcumsumexp": lambda x, _: x.logcumsumexp(1),
    "softmax": with_gradients(lambda x, _: x.squeeze(2).softmax(1).view_as(x)),
    "log_softmax": with_gradients(lambda x, _: x.squeeze(2).log_softmax(1).view_as(x)),
    "vecdot": lambda x, y: torch.linalg.vecdot(x, y, dim=1),
    "bmm": lambda x, y: x.mT @ y,
    "einsum": lambda x, y: torch.einsum("otk,otk->ok", x, y),
    "tensordot": lambda x, y: torch.tensordot(x, y, ([0, 1], [0, 1])),
    "mm": lambda x, y: x.flatten(1) @ y[:8].flatten(1).T,
    "mv": lambda x, y: x.flatten(1) @ y[0].flatten(),
    "vector by matrix": lambda x, y: y[..., 0].flatten() @ x.flatten(0, 1),
    "addmv": lambda x, y: torch.addmv(y[:, 0, 0], x.flatten(1), y[0].flatten()),
    "addbmm": lambda x, y: torch.addbmm(y[0, 0], x.mT, y),
    "average pool": lambda x, _: F.adaptive_avg_pool1d(x.mT, 1),
    "embedding": embedding_gradient,
    "embedding_bag": lambda x, _: F.embedding_bag(labels(x[:1, :, 0], x.shape[1]), x[0]),
    "index_add": lambda x, _: x[:, :3].index_add(1, labels(x[0, :, 0], 3), x),
    "linear": layer(linear, 2),
    "convolution": layer(convolution, 2),
    "cross_entropy": with_gradients(lambda x, _: F.cross_entropy(x, labels(x[:, 0], 3))),
    "nll_loss": lambda x, _: F.nll_loss(x.flatten(0, 1), labels(x[..., 0], x.shape[2]).flatten()),
}

# These see all the elements as one vector.
VECTOR_SUMS: dict[str, Function] = {
    "dot": lambda x, y: x.dot(y),
    "dot with itself": lambda x, _: x.dot(x),
    "vdot": lambda x, y: x.vdot(y),
    "complex vdot": lambda x, y: torch.complex(x, y).vdot(torch.complex(y, x * 3)),
    "mse_loss": with_gradients(lambda x, y: F.mse_loss(x, -y)),
    "l1_loss": lambda x, y: F.l1_loss(x, -y),
    "smooth_l1_loss": lambda x, y: F.smooth_l1_loss(x, -y),
    "huber_loss": lambda x, y: F.huber_loss(x, -y),
    "soft_margin_loss": F.soft_margin_loss,
    "binary_cross_entropy": F.binary_cross_entropy,
    "binary_cross_entropy_with_logits": F.binary_cross_entropy_with_logits,
    "kl_div": lambda x, y: F.kl_div(-x - 1, y, reduction="sum"),
    "bincount": lambda x, _: labels(x, 3).bincount(x),
    "histc": lambda x, _: x.histc(4, 0, 1),
    "histogram": lambda x, y: torch.histogram(x, 4, range=(0, 1), weight=y).hist,
    "scatter_add": lambda x, _: x[:3].scatter_add(0, labels(x, 3), x),
}

PRODUCTS: dict[str, Function] = {
    "prod": lambda x, _: near_one(x).prod(1),
    "cumprod": lambda x, _: near_one(x).cumprod(1),
}

# These square their terms, so they are tried at the ends of the range too.
SPREADS: dict[str, Function] = {
    "var": lambda x, _: x.var(1),
    "std": lambda x, _: x.std(1),
    "std_mean": lambda x, _: torch.std_mean(x, 1, correction=0),
    "norm": lambda x, _: torch.linalg.vector_norm(x, dim=1),
    "norm of order 1": lambda x, _: torch.linalg.vector_norm(x, 1, dim=1),
    "norm of order 3": lambda x, _: torch.linalg.vector_norm(x, 3, dim=1),
    "norm of order -2": lambda x, _: torch.linalg.vector_norm(x, -2, dim=1),
    "foreach norm": lambda x, y: torch._foreach_norm([x, y]),
    "dist": lambda x, y: x.dist(y),
    "normalize": lambda x, _: F.normalize(x, dim=1, eps=0),
    "cosine_similarity": lambda x, y: F.cosine_similarity(x, y, eps=0),
    "cdist": lambda x, y: torch.cdist(x[:4].flatten(1), y[:2].flatten(1)),
    "cdist by matmul": lambda x, y: torch.cdist(
        x[:4].flatten(1), -y[:2].flatten(1), 2, "use_mm_for_euclid_dist"
    ),
    "pdist": lambda x, y: F.pdist(torch.stack([x, -y]).flatten(1)),
    "weight_norm": lambda x, _: torch._weight_norm(x, x.new_ones(len(x), 1, 1)),
}

NORMALISATIONS: dict[str, Function] = {
    "layer_norm": layer(lambda x, w, b: F.layer_norm(x.mT, x.shape[1:2], w, b).mT, 1),
    "layer_norm over batches": layer(lambda x, w, b: F.layer_norm(x, x.shape[2:], w, b), 2),
    "layer_norm with no eps": lambda x, _: F.layer_norm(x, x.shape[1:], eps=0),
    "rms_norm": layer(lambda x, w, _: F.rms_norm(x.mT, x.shape[1:2], w).mT, 1),
    "group_norm": layer(lambda x, w, b: F.group_norm(x.mT, 1, w, b).mT, 2),
    "batch_norm": layer(lambda x, w, b: batch_norm(x, w, b).permute(2, 0, 1), 2),
    "running statistics": running_statistics,
}

WIDE = (torch.float32,)
FAMILIES = [
    (SUMS, LAYOUTS, ("uniform", "equal"), WIDE),
    (SUMS, ("middle",), ("uniform",), (torch.bfloat16,)),
    (VECTOR_SUMS, ("flat",), ("uniform", "equal"), WIDE),
    (PRODUCTS, LAYOUTS, ("uniform",), WIDE),
    (SPREADS, LAYOUTS, ("uniform", "equal"), WIDE),
    (SPREADS, ("middle",), ("offset", "tiny", "large", "huge"), WIDE),
    (NORMALISATIONS, ("columns", "middle"), ("uniform", "offset", "tiny", "large"), WIDE),
]


@dataclass(frozen=True)
class Case:
    op: str
    function: Function
    layout: str
    data: str
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{self.op}/{self.layout}/{self.data}/{str(self.dtype).removeprefix('torch.')}"

    def score(self, elements: int) -> float:
        x, y = operands(self.data, self.dtype, elements)
        if self.layout != "flat":
            outer, inner = LAYOUTS[self.layout]
            sizes = outer, elements // (outer * inner), inner
            x, y = (part[: math.prod(sizes)].view(sizes) for part in (x, y))
        moves = (lambda t: t.to("tpu"), lambda t: t, widened)
        results = [tree_leaves(self.function(move(x), move(y))) for move in moves]
        return max(score(*triple, pooled=True) for triple in zip(*results, strict=True))


@lru_cache(maxsize=1)
def operands(data: str, dtype: torch.dtype, elements: int) -> Tensor:
    uniform = torch.rand(2, elements, generator=torch.Generator().manual_seed(0))
    return DATA[data](uniform).to(dtype)


def cases() -> Iterator[Case]:
    for functions, layouts, kinds, dtypes in FAMILIES:
        for data, dtype, layout, op in itertools.product(kinds, dtypes, layouts, functions):
            yield Case(op, functions[op], layout, data, dtype)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", nargs="+", default=["*"], help="patterns such as 'norm*/tiny/*'")
    parser.add_argument("--elements", type=int, default=ELEMENTS)
    arguments = parser.parse_args()
    chosen = [c for c in cases() if any(fnmatch.fnmatch(str(c), k) for k in arguments.k)]
    if not chosen:
        parser.error("no case matches")
    failures = 0
    with torch.tpu.padding(torch.tpu.Padding.OFF):
        for case in chosen:
            if (result := case.score(arguments.elements)) > 1:
                failures += 1
                print(f"{case}: {result:.3g} times the error that is allowed", flush=True)
    print(f"{len(chosen) - failures} of {len(chosen)} cases pass")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
