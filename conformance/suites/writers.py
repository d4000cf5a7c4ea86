"""Ops that write to an argument, and that PyTorch's databases never call directly."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.testing._internal.opinfo.core import OpInfo, SampleInput

from conformance.suites.dense import call_densely
from conformance.suites.entry import entry

aten = torch.ops.aten


def pair() -> list[Tensor]:
    return [torch.rand(3, 4), torch.rand(5)]


def steps() -> list[Tensor]:
    return [torch.tensor(2.0), torch.tensor(2.0)]


def with_scalers(*args: Any, **kwargs: Any) -> list[SampleInput]:
    """Under a gradient scaler, a fused step also writes the gradients, or skips everything."""
    scalers = [{"grad_scale": torch.tensor(4.0), "found_inf": torch.tensor(f)} for f in (0.0, 1.0)]
    options = [{**kwargs, "maximize": False, **scaler} for scaler in [{}, *scalers]]
    return [SampleInput(args[0], args=args[1:], kwargs=each) for each in options]


def adam() -> list[SampleInput]:
    rates = {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.1, "eps": 1e-8}
    return with_scalers(*(pair() for _ in range(5)), steps(), **rates, amsgrad=True)


def sgd() -> list[SampleInput]:
    rates = {"lr": 0.1, "momentum": 0.9, "dampening": 0.0, "weight_decay": 0.1}
    return with_scalers(pair(), pair(), pair(), **rates, nesterov=False, is_first_step=False)


def adagrad() -> list[SampleInput]:
    rates = {"lr": 0.1, "lr_decay": 0.1, "weight_decay": 0.1, "eps": 1e-8}
    return with_scalers(pair(), pair(), pair(), steps(), **rates)


def on_a_matrix(*args: Any) -> Callable[[], list[SampleInput]]:
    return lambda: [SampleInput(torch.rand(3, 4), *args)]


def counted(count: int) -> Tensor:
    return torch.arange(float(count))


SAMPLES: dict[str, Callable[[], list[SampleInput]]] = {
    "_fused_adam_": adam,
    "_fused_adamw_": adam,
    "_fused_sgd_": sgd,
    "_fused_adagrad_": adagrad,
    "_amp_foreach_non_finite_check_and_unscale_": lambda: [
        SampleInput([*pair(), torch.tensor([last])], torch.zeros(1), torch.tensor([0.25]))
        for last in (1.0, torch.inf)
    ],
    "_amp_update_scale_": lambda: [
        SampleInput(torch.ones(1), torch.ones(1).int(), torch.tensor([found]), 2.0, 0.5, 2)
        for found in (0.0, 1.0)
    ],
    "batch_norm_update_stats": on_a_matrix(counted(4), counted(4), 0.1),
    "embedding_renorm_": on_a_matrix(torch.tensor([0, 2]), 0.5, 2.0),
    # Equal bounds leave one possible draw.
    "rrelu_with_noise": on_a_matrix(torch.zeros(3, 4), 0.25, 0.25, True),
    "rrelu_with_noise_": on_a_matrix(torch.zeros(3, 4), 0.25, 0.25, True),
    "random_": on_a_matrix(2, 3),
    "bernoulli_": lambda: [*on_a_matrix(1.0)(), *on_a_matrix(torch.ones(4))()],
    "copy_": lambda: [*on_a_matrix(counted(4))(), *on_a_matrix(counted(4).long())()],
    "fill_": lambda: [*on_a_matrix(2.0)(), *on_a_matrix(torch.tensor(2.0))()],
    "fill_diagonal_": on_a_matrix(2.0),
    "resize_": on_a_matrix([4, 5]),
    "set_": on_a_matrix(counted(5)),
    "_index_put_impl_": on_a_matrix([torch.tensor([0, 2])], counted(4), True),
    "relu_": on_a_matrix(),
    "gelu_": on_a_matrix(),
    "hardswish_": on_a_matrix(),
    "hardtanh_": on_a_matrix(0.25, 0.75),
}


def samples(name: str, dtype: torch.dtype, requires_grad: bool) -> Iterator[SampleInput]:
    yield from SAMPLES[name]()


def run(name: str, *args: Any, **kwargs: Any) -> object:
    op = getattr(aten, name)
    return call_densely(op, *args, **kwargs) if name.startswith("_fused") else op(*args, **kwargs)


def entries() -> list[OpInfo]:
    return [
        entry(f"aten.{name}", partial(run, name), partial(samples, name), [torch.float32])
        for name in SAMPLES
    ]
