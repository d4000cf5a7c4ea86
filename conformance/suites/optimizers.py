"""PyTorch's `optim_db`: a few steps of every configuration, in each of its implementations."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.testing._internal.common_optimizers import OptimizerInfo, optim_db
from torch.testing._internal.opinfo.core import OpInfo, SampleInput

from conformance.samples import tensors_in
from conformance.suites.dense import call_densely
from conformance.suites.entry import entry

STEPS = 3
# Muon takes only matrices.
SHAPES = [(4, 3), (2, 5)]


def as_sparse(gradient: Tensor) -> Tensor:
    """This is how an embedding's backward makes one. `to_sparse` would be a fallback of our own."""
    rows = torch.arange(len(gradient), device=gradient.device)
    return torch.sparse_coo_tensor(rows[None], gradient, gradient.shape, check_invariants=False)


def train(
    info: OptimizerInfo, params: list[Tensor], targets: list[Tensor], **options: Any
) -> dict[str, object]:
    """Pull parameters towards targets, and return the state, and whose versions a step advances."""
    kind: Any = info.optim_cls
    optimizer = kind(params, **options)

    def closure() -> Tensor:
        errors = [param - target for param, target in zip(params, targets, strict=True)]
        for param, error in zip(params, errors, strict=True):
            gradient = error * error.abs()
            param.grad = as_sparse(gradient) if info.only_supports_sparse_grads else gradient
        return torch.stack([error.abs().pow(3).sum() / 3 for error in errors]).sum()

    def state() -> list[dict[str, object]]:
        return [dict(sorted(optimizer.state[param].items())) for param in params]

    for _ in range(STEPS):
        before = [(t, t._version) for t in tensors_in(state()) if not t.is_inference()]
        optimizer.step(closure)
    return {"state": state(), "advanced": [tensor._version != old for tensor, old in before]}


def run(info: OptimizerInfo, *args: Any, **options: Any) -> object:
    if options.get("fused"):
        return call_densely(train, info, *args, **options)
    return train(info, *args, **options)


def implementations(info: OptimizerInfo) -> list[dict[str, bool]]:
    """The default differs between devices, so the plain loop is asked for by name."""
    flags: list[str] = [flag for flag in ("foreach", "fused") if flag in info.supported_impls]
    plain = dict.fromkeys(flags, False)
    return [plain, *({**plain, flag: True} for flag in flags)]


def samples(info: OptimizerInfo, dtype: torch.dtype, requires_grad: bool) -> Iterator[SampleInput]:
    # One step of L-BFGS is twenty updates by default. After sixty, its history has amplified
    # rounding so far that the CPU is itself outside the tolerance, and is no reference.
    defaults = {"max_iter": 2} if info.step_requires_closure else {}
    for implementation in implementations(info):
        for config in info.optim_inputs_func(device="cpu"):
            params, targets = ([torch.randn(shape).to(dtype) for shape in SHAPES] for _ in range(2))
            options = {**defaults, **config.kwargs, **implementation}
            yield SampleInput(params, args=(targets,), kwargs=options)


def entries() -> list[OpInfo]:
    return [
        entry(f"optim.{info.name}", partial(run, info), partial(samples, info)) for info in optim_db
    ]
