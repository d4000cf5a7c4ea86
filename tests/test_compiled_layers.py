"""Equal layers share a program under torch.compile."""

import copy

import pytest
import torch
import torch.nn.functional as F
from parity import run_script
from torch import nn


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def layers(x, weights, caches=None, dropout=0.0):
    """Each layer has a number of its own, and may write to a cache that it then reads."""
    for index, (up, down) in enumerate(weights):
        hidden = F.dropout(F.linear(x, up).tanh() / (index + 2), dropout)
        if caches:
            cache, position = caches[index]
            hidden = hidden + cache.index_copy_(0, position, hidden[:1]).sum(0)
        x = (x + F.linear(hidden, down).sin() * 0.5).clamp(-3, 3).neg().cos()
    return x


def weights_of(depth, width=4):
    return [(torch.randn(2 * width, width), torch.randn(width, 2 * width)) for _ in range(depth)]


def moved(tree, requires_grad=False):
    return [tuple(t.to("tpu").requires_grad_(requires_grad) for t in pair) for pair in tree]


def programs_of(function, *arguments):
    with torch.tpu.capture_programs() as programs:
        result = function(*arguments)
    return result, programs


def compiles_of(function, *arguments):
    torch.tpu.synchronize()
    torch.tpu.reset_stats()
    function(*arguments)
    torch.tpu.synchronize()
    return torch.tpu.stats()["compiles"]


@pytest.mark.usefixtures("first_sizes")
def test_deep_models_compile_no_more_than_shallow_ones():
    def programs(depth):
        with torch.tpu.dry_run(), torch.device("tpu"):
            blocks = (nn.TransformerEncoderLayer(512, 4, dropout=0.0) for _ in range(depth))
            model, x = torch.compile(nn.Sequential(*blocks)), torch.randn(128, 16, 512)
            return programs_of(lambda: model(x).sum().backward())[1]

    shallow, deep = programs(4), programs(12)
    assert {p.stablehlo for p in deep} == {p.stablehlo for p in shallow}
    assert sum(p.launches for p in deep) == sum(p.launches for p in shallow) + 2 * 8


@pytest.mark.usefixtures("unpadded")
def test_light_layers_share_a_few_launches_and_follow_the_cpu():
    x, weights = torch.randn(3, 4), weights_of(10)
    on_tpu = moved(weights, requires_grad=True)
    y, programs = programs_of(torch.compile(layers), x.to("tpu"), on_tpu)
    assert max(p.launches for p in programs) >= 3
    assert sum(p.launches for p in programs) <= 6
    y.sum().backward()
    expected = layers(x, [[w.requires_grad_() for w in pair] for pair in weights])
    expected.sum().backward()
    grads = [[w.grad for pair in each for w in pair] for each in (on_tpu, weights)]
    torch.testing.assert_close((y, grads[0]), (expected, grads[1]), check_device=False)


@pytest.mark.parametrize(("rows", "is_cut"), [(2, True), (1, False)], ids=["prompt", "token"])
@pytest.mark.usefixtures("unpadded")
def test_caches_are_donated_and_checked(rows, is_cut):
    x, weights, function = torch.randn(rows, 4), weights_of(7), torch.compile(layers)
    caches = [(torch.zeros(5, 8), torch.tensor([index % 5])) for index in range(7)]
    on_tpu = x.to("tpu"), moved(weights), moved(caches)
    for _ in range(2):
        y, programs = programs_of(function, *on_tpu)
        expected = layers(x, weights, caches)
        torch.testing.assert_close((y, on_tpu[2]), (expected, caches), check_device=False)
    assert (sum(p.launches for p in programs) > 1) == is_cut
    donated = "tensor<5x8xf32> {tf.aliasing_output"
    assert sum(p.launches * p.stablehlo.count(donated) for p in programs) == 7
    on_tpu[2][3][1].fill_(5)
    with pytest.raises(IndexError):
        function(*on_tpu).cpu()


@pytest.mark.usefixtures("unpadded")
def test_each_layer_draws_its_own_numbers_and_a_graph_holds_them_all():
    x, weights = torch.randn(3, 4).to("tpu"), moved(weights_of(7))
    function, graph = torch.compile(layers), torch.tpu.TPUGraph()
    torch.manual_seed(1)
    first, programs = programs_of(function, x, weights, None, 0.5)
    assert max(p.launches for p in programs) > 1
    assert not torch.equal(function(x, weights, None, 0.5), first)
    torch.manual_seed(1)
    torch.testing.assert_close(layers(x, weights, None, 0.5), first)
    with torch.tpu.graph(graph):
        replayed = function(x, weights, None, 0.5)
    torch.manual_seed(1)
    assert [p.launches for p in programs_of(graph.replay)[1]] == [1]
    torch.testing.assert_close(replayed, first)


@pytest.mark.usefixtures("first_sizes")
def test_dynamic_sizes_share_padded_programs():
    weights, function = weights_of(7), torch.compile(layers)
    on_tpu = moved(weights)

    def check(rows):
        x = torch.randn(rows, 4)
        given = x.to("tpu")
        torch._dynamo.mark_dynamic(given, 0)
        y, programs = programs_of(function, given, on_tpu)
        assert max(p.launches for p in programs) > 1
        torch.testing.assert_close(y.cpu(), layers(x, weights))

    with torch.tpu.padding(torch.tpu.Padding.POISON):
        compiles = [compiles_of(check, rows) for rows in (9, 11, 13, 10, 14)]
    assert sum(compiles[2:]) == 0


@pytest.mark.usefixtures("unpadded")
def test_an_optimizer_is_divided_by_parameter():
    def train(model, wrap):
        optimizer = torch.optim.RMSprop(model.parameters(), foreach=True)
        for parameter in model.parameters():
            parameter.grad = parameter.detach().clone()
        return programs_of(wrap(optimizer.step))[1]

    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(9)))
    on_tpu = copy.deepcopy(model).to("tpu")
    assert max(p.launches for p in train(on_tpu, torch.compile)) >= 3
    train(model, lambda step: step)
    torch.testing.assert_close(on_tpu.state_dict(), model.state_dict(), check_device=False)


def test_links_are_verified():
    result = run_script(
        """
        import torch
        def layers(x, weights):
            for weight in weights:
                x = (x @ weight).sin().add(1).mul(2).cos().neg().exp().tanh()
            return x
        x, *weights = torch.randn(10, 3, 3)
        function, on_tpu = torch.compile(layers), [weight.to("tpu") for weight in weights]
        for _ in range(2):
            torch.testing.assert_close(function(x.to("tpu"), on_tpu).cpu(), layers(x, weights))
        print(torch.tpu.stats()["launches"], torch.tpu.stats()["compiles"])
        """,
        TORCH_TPU_VERIFY="1",
    )
    assert result.stdout.split() == ["6", "1"], result.stderr
