"""A graphed callable must behave as the plain one does on the CPU."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


def batch(device, seed=0):
    return torch.randn(4, 3, generator=torch.Generator().manual_seed(seed)).to(device)


def layers(device, *more):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 3), *more).to(device)


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


@scenario
def one_sample_twice(graphed, device):
    sample = batch(device)
    subtract = graphed(lambda a, b: a - b, (sample, sample))
    return subtract(batch(device, 1), sample), subtract(sample, batch(device, 1)), sample


@scenario
def copies(graphed, device):
    model = graphed(layers(device), (batch(device),))
    twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    twins.append(graphed(copy.deepcopy(twins[0]), (batch(device),)))
    for twin in twins:
        nn.init.ones_(twin[0].weight)
    return [each(batch(device)) for each in (model, *twins)]


@scenario
def frozen_and_unfrozen(graphed, device):
    model, seen = layers(device), []
    model[0].bias.requires_grad_(False)
    graphed(model, (batch(device),))
    for weight, bias in ((True, False), (True, True), (False, True), (True, False)):
        model.zero_grad()
        model[0].weight.requires_grad_(weight), model[0].bias.requires_grad_(bias)
        model(batch(device, 1)).sum().backward()
        seen.append(gradients(model))
    return seen


@scenario
def replaced_parameter(graphed, device):
    model = graphed(layers(device), (batch(device),))
    model[0].bias.data = torch.ones(3, device=device)
    return model(batch(device))


@scenario
def outputs_and_gradients_are_the_callers_own(graphed, device):
    model, seen = graphed(layers(device), (batch(device),)), []
    for seed in (1, 2):
        output = model(batch(device, seed)).mul_(2).relu_()
        seen += [output, *torch.autograd.grad(output.sum(), list(model.parameters()))]
    return seen


@scenario
def arguments_changed_in_place(graphed, device):
    double = graphed(lambda a, b: (a.mul_(2), a + b), (batch(device), batch(device)))
    x, y = batch(device, 1), batch(device, 2)
    same, total = double(x, y)
    return same.add_(1), total, x, double(y, y), y


@scenario
def statistics_and_modes(graphed, device):
    model = graphed(layers(device, nn.BatchNorm1d(3)), (batch(device),))
    trained = model(batch(device, 1))
    model[1].eval()
    return trained, model(batch(device, 2)), model.state_dict()


@scenario
def assigned_buffer(graphed, device):
    class Counter(nn.Module):
        def forward(self, x):
            self.calls = self.calls + 1
            return x * self.calls

    (model := Counter()).register_buffer("calls", torch.zeros((), device=device))
    graphed(model, (batch(device),))
    return [model(batch(device)) for _ in range(2)]


@scenario
def closure_and_keys_in_another_order(graphed, device):
    model, x, y = layers(device), batch(device), batch(device, 1)
    function = graphed(lambda named: model(named["x"] - named["y"]), ({"x": x, "y": y},))
    function({"x": y, "y": x}).sum().backward()
    return function({"y": x, "x": y}), gradients(model)


@pytest.mark.parametrize("run", SCENARIOS)
def test_a_graphed_callable_does_what_the_plain_one_does(run):
    expected = run(lambda function, _: function, "cpu")
    assert_close(run(torch.tpu.make_graphed_callables, "tpu"), expected, check_device=False)


def test_python_runs_only_where_the_graphs_would_be_wrong():
    model, calls, x = layers("tpu", nn.Tanh()), [], batch("tpu")
    model[1].register_forward_hook(lambda *_: calls.append(1))
    torch.tpu.make_graphed_callables(model, (x,), num_warmup_iters=0)
    model[0].bias.requires_grad_(False)
    model(x).sum().backward()
    assert len(calls) == 1
    model(x.requires_grad_()).sum().backward()
    assert (len(calls), x.grad.shape) == (2, x.shape)


def test_a_backward_pass_that_the_graph_would_get_wrong_raises():
    x = batch("tpu").requires_grad_()
    model = torch.tpu.make_graphed_callables(layers("tpu"), (x,))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(model(x).sum(), x, create_graph=True)
    loss = model(x).sum()
    nn.init.zeros_(model[0].weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
