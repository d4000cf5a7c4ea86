"""linear_cross_entropy, at sizes where it takes the classes in blocks."""

import re

import pytest
import torch
import torch.nn.functional as F
from parity import assert_matches_cpu, assert_raises_as_cpu
from torch.testing import assert_close

ROWS, CLASSES = 500, 2100


def layer():
    return torch.randn(ROWS, 6), torch.randn(CLASSES, 6), torch.randn(CLASSES)


def indices():
    return torch.randint(CLASSES, (ROWS,)).index_fill(0, torch.arange(0, ROWS, 7), -100)


def make_whole_logits(programs):
    whole = re.compile(rf"dot_general.*-> \(?tensor<({ROWS}x{CLASSES}|{CLASSES}x{ROWS})x")
    return any(whole.search(program.stablehlo) for program in programs)


def results_of(device, dtype, tensors, target, weight=None, loss=F.linear_cross_entropy, **options):
    def moved(x):
        return x if x is None else x.to(device, dtype if x.is_floating_point() else None)

    x, matrix, bias = leaves = [moved(x).requires_grad_() for x in tensors]
    losses = loss(x, matrix, moved(target), linear_bias=bias, weight=moved(weight), **options)
    results = losses, *torch.autograd.grad(losses.square().mean(), leaves)
    return [result.detach().cpu().float() for result in results]


@pytest.mark.parametrize("has_probabilities", [False, True])
@pytest.mark.parametrize(
    ("reduction", "smoothing", "is_weighted"),
    [("mean", 0, False), ("mean", 0.2, True), ("none", 0, True)],
)
@pytest.mark.usefixtures("unpadded")
def test_values_and_gradients_agree_with_float64(
    has_probabilities, reduction, smoothing, is_weighted
):
    target = torch.randn(ROWS, CLASSES).softmax(1) if has_probabilities else indices()
    arguments = layer(), target, torch.rand(CLASSES) if is_weighted else None
    options = {"reduction": reduction, "label_smoothing": smoothing}
    with torch.tpu.capture_programs() as programs:
        actual = results_of("tpu", torch.float32, *arguments, **options)
    assert_close(actual, results_of("cpu", torch.float64, *arguments, **options))
    assert not make_whole_logits(programs)


def test_a_plain_linear_layer_does_make_the_whole_logits():
    with torch.tpu.padding(torch.tpu.Padding.OFF), torch.tpu.capture_programs() as programs:
        _needed = F.linear(*(tensor.to("tpu") for tensor in layer()))
    assert make_whole_logits(programs)


@pytest.mark.usefixtures("unpadded")
def test_compiled_with_banned_classes():
    tensors, target = layer(), torch.randint(600, CLASSES, (ROWS,))
    tensors[2][:600] = -torch.inf
    compiled = torch.compile(lambda *rest, **named: F.linear_cross_entropy(*rest, **named))
    with torch.tpu.capture_programs() as programs:
        actual = results_of("tpu", torch.float32, tensors, target, loss=compiled)
    assert_close(actual, results_of("cpu", torch.float64, tensors, target))
    assert not make_whole_logits(programs)


def test_autocast_rounds_the_operands_and_gives_float32():
    x, matrix, _ = layer()
    target = indices()
    with torch.autocast("tpu", torch.bfloat16):
        loss = F.linear_cross_entropy(x.to("tpu"), matrix.to("tpu"), target.to("tpu"))
    rounded = (t.bfloat16().float() for t in (x, matrix))
    assert_close(loss.cpu(), F.linear_cross_entropy(*rounded, target))


def test_double_backward():
    def slope(x, matrix, target):
        return torch.autograd.grad(F.linear_cross_entropy(x, matrix, target), x, create_graph=True)

    assert_matches_cpu(slope, *layer()[:2], indices(), gradients=True)


@pytest.mark.parametrize("target", [torch.full((ROWS,), CLASSES), torch.zeros(ROWS + 1).long()])
def test_a_wrong_target_raises(target):
    assert_raises_as_cpu(
        lambda *inputs: F.linear_cross_entropy(*inputs).cpu(), *layer()[:2], target
    )
