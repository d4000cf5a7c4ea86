"""A call that is recognised from the last time must still be answered for what it is now."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from parity import assert_matches_cpu, assert_raises_as_cpu
from torch.utils.flop_counter import FlopCounterMode


def test_a_settled_loop_may_change_one_thing_at_a_time():
    def loop(x, y):
        changes = [
            (x, y, 2),
            (x, y, 0.5),
            (x, y, 3),
            (x, y, 1j),
            (x, y, 2 + 1j),
            (x, x, 2),
            (x, y.t(), 2),
            (x, y.double(), 2),
            (x, y[:1], 2),
            (x, y[1:2], 2),
            (x, torch._neg_view(y), 2),
        ]
        steps = [step for change in changes for step in (changes[0], changes[0], change)]
        return [(a * number + b).sum(0) for a, b, number in steps]

    assert_matches_cpu(loop, torch.randn(3, 3), torch.randn(3, 3))


def test_a_number_may_choose_another_formula():
    def powers(x):
        single = [x.pow(exponent) for exponent in (2.0, 2.0, 2.0, 0.5, 2.0, 1.7, -1.0, 0.0)]
        pairs = ([2.0, 0.5], [2.0, 0.5], [0.5, 2.0], [1.7, 0.0])
        return single + [each for pair in pairs for each in torch._foreach_pow([x, x], pair)]

    assert_matches_cpu(powers, torch.rand(4) + 0.5)


def test_a_number_is_checked_at_every_call():
    assert_raises_as_cpu(
        lambda x: [x.fill_(number) for number in (1, 2, 3, 300)], torch.zeros(2, dtype=torch.int8)
    )


def test_an_overlap_is_noticed_at_every_call():
    assert_raises_as_cpu(
        lambda x: [x[:4].add_(x[start : start + 4]) for start in (4, 5, 4, 1)], torch.ones(9)
    )


def test_a_shrunken_storage_is_noticed_at_every_call():
    x = torch.ones(4).to("tpu")
    assert [(x + 1).sum().item() for _ in range(3)] == [8] * 3
    x.untyped_storage().resize_(4)
    with pytest.raises(RuntimeError, match="bytes of storage"):
        x + 1


def test_the_default_dtype_is_noticed_at_every_call():
    x = torch.arange(3).to("tpu")
    assert {(x / 2).dtype for _ in range(3)} == {torch.float32}
    torch.set_default_dtype(torch.float64)
    try:
        assert (x / 2).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.usefixtures("unpadded")
def test_threads_make_the_same_calls_and_free_their_storages():
    def count(step):
        x = torch.zeros(2).to("tpu")
        for _ in range(100):
            x, *_ = [x + step for _ in range(3)]
        return x.tolist()

    before = torch.tpu.memory_allocated()
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(count, (1, 2, 3))) == [[100, 100], [200, 200], [300, 300]]
    assert torch.tpu.memory_allocated() <= before


@pytest.mark.parametrize("count", [1, 8, 9, 30])
@pytest.mark.usefixtures("unpadded")
def test_storages_that_are_dropped_together_are_all_freed(count):
    tensors = [torch.ones(4).to("tpu") for _ in range(count)]
    held = torch.tpu.memory_allocated()
    del tensors
    assert torch.tpu.memory_allocated() == held - 16 * count


def test_a_backward_pass_runs_on_the_thread_that_asks_for_it():
    x, threads = torch.ones(2).to("tpu").requires_grad_(), []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    x.sum().backward()
    torch.autograd.grad(x.sum(), x)
    assert threads == [threading.get_ident()] * 2
    assert torch._C._is_multithreading_enabled()


def linear_operands(leading=(2, 3), dtype=torch.float32):
    return [torch.randn(sizes).to(dtype) for sizes in ((*leading, 4), (5, 4), (5,))]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("leading", [(), (3,), (2, 3), (2, 0), (2, 1, 3)])
def test_a_linear_layer_matches_the_cpu(leading, dtype):
    def layers(x, weight, bias):
        turned = x.transpose(0, -2) if x.dim() > 2 else x
        by_columns = weight.t().contiguous().t()
        return F.linear(x, weight, bias), F.linear(x, by_columns), F.linear(turned, weight)

    assert_matches_cpu(layers, *linear_operands(leading, dtype))
    assert_matches_cpu(layers, *linear_operands(leading), gradients=True)


def test_the_gradients_of_a_linear_layer_can_be_counted_batched_and_differentiated():
    def gradients(x, weight, bias):
        leaves, y = (x, weight, bias), F.linear(x, weight, bias)
        with FlopCounterMode(display=False) as counter:
            torch.autograd.grad(y, leaves, y.detach(), retain_graph=True)
        stacked = torch.stack([y, -y]).detach()
        batched = torch.autograd.grad(y, leaves, stacked, retain_graph=True, is_grads_batched=True)
        slopes = torch.autograd.grad(y.sin().sum(), leaves, create_graph=True)
        return counter.get_total_flops(), batched, slopes

    assert_matches_cpu(gradients, *linear_operands(), gradients=True)


def test_a_frozen_linear_layer_does_not_keep_its_input():
    def gradient(x, weight, bias):
        hidden = x + 1
        y = F.linear(hidden, weight.detach(), bias)
        hidden.zero_()
        return y

    assert_matches_cpu(gradient, *linear_operands(), gradients=True)


def test_a_linear_layer_is_one_op_unless_something_needs_its_parts():
    def called(x, weight, bias):
        with torch.profiler.profile() as profile:
            F.linear(x, weight, bias)
        return {event.name for event in profile.events()}

    x, weight, bias = (each.to("tpu") for each in linear_operands())
    assert "aten::addmm" not in called(x, weight, bias)
    assert "aten::addmm" not in called(x, weight.requires_grad_(), bias)
    with torch.no_grad():
        assert "aten::addmm" not in called(x, weight, bias)
        with FlopCounterMode(display=False) as counter:
            F.linear(x, weight, bias)
    assert counter.get_total_flops() == 2 * 6 * 4 * 5


def test_a_linear_layer_keeps_its_transforms_and_its_errors():
    def transformed(x, weight, bias):
        with torch.no_grad(), forward_ad.dual_level():
            dual = F.linear(forward_ad.make_dual(x, x + 1), weight, bias)
            tangent = forward_ad.unpack_dual(dual).tangent
        return tangent, torch.vmap(lambda rows: F.linear(rows, weight, bias))(x)

    x, weight, bias = linear_operands()
    assert_matches_cpu(transformed, x, weight, bias)
    assert_raises_as_cpu(F.linear, x, weight.t(), bias)
    assert_raises_as_cpu(F.linear, x, weight.double(), bias)
