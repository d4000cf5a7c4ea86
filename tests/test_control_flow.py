"""Under torch.compile, loops and branches stay on the device."""

import pytest
import torch
from parity import assert_matches_cpu
from torch._higher_order_ops import associative_scan, scan


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def compiled_on_tpu(function):
    compiled = torch.compile(function, fullgraph=True)
    return lambda x, *rest: (compiled if x.is_tpu else function)(x, *rest)


def iterate(x, weight, count):
    def step(i, x):
        return i + 1, (x @ weight).tanh()

    return torch.while_loop(lambda i, _: i < count, step, (torch.zeros_like(count), x))


def test_a_while_loop_makes_no_read_and_can_be_captured():
    x, weight, count = torch.randn(2, 3), torch.randn(3, 3) / 2, torch.tensor(100)
    inputs, compiled = [each.tpu() for each in (x, weight, count)], torch.compile(iterate)
    results = compiled(*inputs)
    assert torch.tpu.stats()["host_reads"] == 0
    torch.testing.assert_close(results, iterate(x, weight, count), check_device=False)
    with torch.tpu.graph(graph := torch.tpu.TPUGraph()):
        results = compiled(*inputs)
    for trips in (0, 7):
        inputs[2].fill_(trips)
        graph.replay()
        torch.testing.assert_close(
            results, iterate(x, weight, count.fill_(trips)), check_device=False
        )


def test_a_bad_index_ends_a_loop_and_spares_what_comes_after():
    def follow(links, start):
        return torch.while_loop(lambda i: i.sum() != 0, lambda i: (links[i],), (start,))[0]

    compiled, total = torch.compile(follow), torch.ones(1).tpu()
    total += compiled(torch.tensor([0, 2, 9]).tpu(), torch.tensor([1]).tpu()) + 5
    with pytest.raises(IndexError):
        total.item()
    total += compiled(torch.tensor([0, 2, 0]).tpu(), torch.tensor([1]).tpu()) + 1
    assert total.item() == 2


def branches(x, weight):
    return torch.cond(x.sum() > 0, lambda x: x.sin() @ weight, lambda x: x.cos() * 2, (x,))


def test_a_branch_and_its_gradient_make_no_read():
    function = compiled_on_tpu(branches)
    for x in (torch.rand(2, 3), -torch.rand(2, 3)):
        assert_matches_cpu(function, x, torch.randn(3, 3), gradients=True)
    torch.tpu.reset_stats()
    function(*(torch.ones(n, 3, device="tpu", requires_grad=True) for n in (2, 3))).sum().backward()
    assert torch.tpu.stats()["host_reads"] == 0


def test_a_branch_that_is_not_taken_cannot_fail():
    def look_up(table, i):
        return torch.cond(i.sum() < len(table), lambda: table[i], lambda: -table[:1], ())

    function = compiled_on_tpu(look_up)
    for i in (1, 5):
        assert_matches_cpu(function, torch.randn(3), torch.tensor([i]))


def test_loops_and_branches_nest():
    def collatz(n):
        def step(n, count):
            return torch.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1, ()), count + 1

        return torch.while_loop(lambda n, _: n > 1, step, (n, torch.zeros_like(n)))[1]

    count = torch.compile(collatz)(torch.tensor(27).tpu())
    assert torch.tpu.stats()["host_reads"] == 0
    assert count.item() == 111


def test_a_loop_that_draws_or_reads_still_runs():
    def walk(x):
        def step(i, x):
            return i + 1, torch.stack([x[1], torch.rand_like(x[0])])

        return torch.while_loop(lambda i, _: i < 2, step, (x.new_zeros(()), x))[1]

    first, second = torch.compile(walk)(torch.zeros(2).tpu()).tolist()
    assert 0 < first != second > 0


def recur(xs, weight):
    def step(state, x):
        state = (state @ weight + x).tanh()
        return state, state * 2

    return scan(step, torch.zeros_like(xs[0]), xs)


def test_a_scan_and_its_gradient():
    assert_matches_cpu(
        compiled_on_tpu(recur), torch.randn(6, 2, 3), torch.randn(3, 3), gradients=True
    )


@pytest.mark.usefixtures("unpadded")
@pytest.mark.parametrize(
    ("function", "growth"),
    [
        (lambda xs: recur(xs, xs[0])[1], 1),
        (lambda xs: associative_scan(torch.add, xs, 0, combine_mode="generic"), 2.5),
        (lambda xs: associative_scan(torch.add, xs, 0), 2.5),
    ],
    ids=["scan", "generic", "pointwise"],
)
def test_programs_hardly_grow_with_the_length(function, growth):
    def lines(length):
        xs = torch.randn(length, 2, 2) / 4
        with torch.tpu.capture_programs() as programs:
            result = torch.compile(function, dynamic=False)(xs.tpu()).cpu()
        torch.testing.assert_close(result, function(xs))
        return sum(program.stablehlo.count("\n") * program.launches for program in programs)

    assert lines(64) <= growth * lines(8)
