"""The foreach and fused optimizers, gradient clipping and the gradient scaler."""

from inspect import signature

import pytest
import torch
import torch.nn.functional as F
from parity import assert_matches_cpu

OPTIMIZERS = [
    (torch.optim.Adam, {"weight_decay": 0.1, "amsgrad": True}),
    (torch.optim.AdamW, {"maximize": True}),
    (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.2}),
    (torch.optim.Adagrad, {"lr_decay": 0.1, "weight_decay": 0.1}),
]


def parameters_and_gradients(steps):
    params = [torch.randn(3, 4).T, torch.randn(5), torch.randn(0)]
    return params, [[torch.randn_like(p) for p in params] for _ in range(steps)]


@pytest.mark.parametrize("form", ["foreach", "fused"])
@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)
@pytest.mark.usefixtures("first_sizes")
def test_scheduled_steps_match_and_compile_once(kind, options, form):
    compilations = []

    def train(params, gradients):
        optimizer = kind(params, lr=0.1, **options, **{form: True})
        for grads in gradients:
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad
            torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.7
            torch.tpu.synchronize()
            compilations.append(torch.tpu.stats()["compiles"])
        return [dict(sorted(optimizer.state[p].items())) for p in params]

    assert_matches_cpu(train, *parameters_and_gradients(5))
    assert compilations[-1] == compilations[-3]


def every_form():
    for name, kind in vars(torch.optim).items():
        if isinstance(kind, type) and kind is not torch.optim.Optimizer:
            forms = [
                {form: True} for form in ("foreach", "fused") if form in signature(kind).parameters
            ]
            for form in [{"foreach": False} if forms else {}, *forms]:
                yield pytest.param(kind, form, id=f"{name}-{form}")


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "form"), list(every_form()))
def test_every_optimizer_in_every_form(kind, form):
    def train(weight, rows):
        optimizer = kind([weight.requires_grad_()], lr=0.05, **form)

        def closure():
            optimizer.zero_grad()
            picked = F.embedding(rows, weight, sparse=kind is torch.optim.SparseAdam)
            (loss := (picked - 1).square().sum()).backward()
            return loss

        return [optimizer.step(closure) for _ in range(3)]

    # Muon works in bfloat16.
    tolerance = (
        {"rtol": 1.6e-2, "atol": 1e-3} if kind.__name__ == "Muon" else {"rtol": 1e-4, "atol": 1e-5}
    )
    assert_matches_cpu(train, torch.randn(4, 3), torch.tensor([0, 2, 2]), **tolerance)


def test_a_gradient_scaler_under_half_autocast():
    def train(weight, x):
        optimizer = torch.optim.SGD([weight.requires_grad_()], 0.1)
        scaler = torch.amp.GradScaler(x.device.type, 2.0**18)
        for _ in range(4):
            optimizer.zero_grad()
            with torch.autocast(x.device.type, torch.float16):
                loss = (x @ weight).float().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2.0**15

    assert_matches_cpu(train, torch.randn(4, 1), torch.ones(2, 4))


@pytest.mark.parametrize("fused", [False, True])
def test_gradient_scaler_skips_overflows_and_adapts(fused):
    def train(params, gradients):
        optimizer = torch.optim.AdamW(params, lr=0.1, fused=fused)
        scaler = torch.amp.GradScaler(params[0].device.type, init_scale=4.0, growth_interval=2)
        scales = []
        for grads in gradients:
            for param, grad in zip(params, grads, strict=True):
                param.grad = scaler.scale(grad)
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales == [4, 2, 2, 4]
        return [p.grad for p in params]

    params, gradients = parameters_and_gradients(4)
    gradients[1][1][2] = torch.inf
    assert_matches_cpu(train, params, gradients)


def test_fused_step_in_bfloat16_with_a_tensor_rate():
    def step(param, grad, rate):
        param.grad = grad
        torch.optim.Adam([param], lr=rate, fused=True).step()

    assert_matches_cpu(step, *torch.randn(2, 40).bfloat16(), torch.tensor(0.5))
