import copy
import gc
import threading

import pytest
import torch
import torch.nn.functional as F
from parity import run_script
from torch import nn
from torch._decomp import decomposition_table
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:This instance was constructed with capturable")
needs_accelerator_graphs = pytest.mark.skipif(
    not hasattr(torch.accelerator, "Graph"), reason="this torch has no torch.accelerator.Graph"
)


def captured(function):
    graph = torch.tpu.TPUGraph()
    with torch.tpu.graph(graph):
        result = function()
    return graph, result


def counts(function):
    """Return the ops, launches and compiles of a call."""
    torch.tpu.synchronize()
    torch.tpu.reset_stats()
    function()
    torch.tpu.synchronize()
    stats = torch.tpu.stats()
    return stats["ops"], stats["launches"], stats["compiles"]


def on_tpu(*values):
    return torch.tensor(values).to("tpu")


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, check_device=False)


def train_step(model, optimizer, x):
    optimizer.zero_grad()
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    return loss.detach()


@needs_accelerator_graphs
@pytest.mark.usefixtures("unpadded")
def test_an_accelerator_graph_runs_nothing_until_it_is_replayed(tmp_path):
    x, graph = on_tpu(1.0, 2.0), torch.accelerator.Graph()
    torch.tpu.reset_stats()
    with torch.Stream() as stream, graph:
        assert stream.is_capturing()
        assert torch.tpu.is_current_stream_capturing()
        y = x.add_(1) * 2
    assert not stream.is_capturing()
    assert (x.tolist(), torch.tpu.stats()["launches"]) == ([1, 2], 0)
    graph.instantiate()
    assert counts(graph.replay) == (0, 1, 1)
    assert counts(graph.replay) == (0, 1, 0)
    assert (x.tolist(), y.tolist()) == ([3, 4], [6, 8])
    assert torch.accelerator.Graph(pool=graph.pool()).graph_pool == graph.pool()
    graph.debug_dump(str(tmp_path / "graph"))
    assert "stablehlo.multiply" in (tmp_path / "graph").read_text()


OPTIMIZERS = {
    "AdamW": (torch.optim.AdamW, {"foreach": False}, {"capturable": True}),
    "Adam foreach": (torch.optim.Adam, {"foreach": True, "amsgrad": True}, {"capturable": True}),
    "AdamW fused": (torch.optim.AdamW, {"fused": True}, {"capturable": True}),
    "RMSprop": (torch.optim.RMSprop, {"foreach": True}, {"capturable": True}),
    "SGD": (torch.optim.SGD, {"momentum": 0.9}, {}),
}


@pytest.mark.parametrize(("kind", "options", "for_graphs"), OPTIMIZERS.values(), ids=OPTIMIZERS)
@pytest.mark.usefixtures("unpadded")
def test_a_training_step_is_one_launch_and_follows_the_cpu(kind, options, for_graphs):
    model, batches = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 2)), torch.randn(4, 5, 3)
    moved, x = copy.deepcopy(model).to("tpu"), batches[0].to("tpu")
    on_cpu = model, kind(model.parameters(), lr=0.01, **options)
    on_device = moved, kind(moved.parameters(), lr=0.01, **options, **for_graphs)
    train_step(*on_cpu, batches[0])
    train_step(*on_device, x)
    graph, loss = captured(lambda: train_step(*on_device, x))
    for index, batch in enumerate(batches[1:]):
        x.copy_(batch)
        ops, launches, compiles = counts(graph.replay)
        assert (ops, launches, compiles and index) == (0, 1, 0)
        assert_close(loss, train_step(*on_cpu, batch))
    assert_close(moved.state_dict(), model.state_dict())
    assert_close(moved[1].weight.grad, model[1].weight.grad)


def test_an_optimizer_that_is_not_capturable_is_refused():
    weight = on_tpu(1.0).requires_grad_()
    weight.grad = on_tpu(1.0)
    with pytest.raises(RuntimeError, match="capturable"):
        captured(torch.optim.Adam([weight]).step)


@pytest.mark.usefixtures("unpadded")
def test_updates_are_donated():
    x = torch.zeros(8, 3).to("tpu")
    graph, _ = captured(lambda: x[2].add_(1))
    with torch.tpu.capture_programs() as programs:
        graph.replay()
        graph.replay()
    assert [program.launches for program in programs] == [2]
    assert "tensor<8x3xf32> {tf.aliasing_output" in programs[0].stablehlo
    assert x.sum(1).tolist() == [0, 0, 6, 0, 0, 0, 0, 0]


def test_replays_draw_what_eager_code_draws():
    x, own = torch.ones(40).to("tpu").requires_grad_(), torch.Generator("tpu")

    def draw():
        torch.rand(3, device="tpu")
        y = checkpoint(F.dropout, x, use_reentrant=False)
        noise = torch.rand(5, device="tpu", generator=own)
        return y.detach(), *torch.autograd.grad(y.sum(), x), noise

    def states():
        return [torch.tpu.get_rng_state().tolist(), own.get_state().tolist()]

    before = states()
    graph, outputs = captured(draw)
    assert states() == before
    runs = []
    for step in (draw, lambda: graph.replay() or outputs):
        torch.manual_seed(5)
        own.manual_seed(6)
        runs.append([[each.tolist() for each in step()] + states() for _ in range(2)])
    assert runs[0] == runs[1]
    first, second = runs[1]
    assert first[0] == first[1]
    assert all(a != b for a, b in zip(first, second, strict=True))


def test_a_graph_keeps_its_generator_alive():
    def draw():
        return torch.rand(4, device="tpu", generator=torch.Generator("tpu").manual_seed(3))

    graph, y = captured(draw)
    others = [torch.Generator("tpu").manual_seed(9) for _ in range(20)]
    graph.replay()
    assert y.tolist() == draw().tolist()
    assert {other.get_offset() for other in others} == {0}


def test_static_tensors_may_be_views_or_still_empty():
    def work(flat, grid, out):
        out[1].copy_(flat[2:5] + grid.t()[0])
        return out.t()[1:]

    flat, out = torch.empty(6, device="tpu"), torch.zeros(2, 3).to("tpu")
    grid = torch.empty(3, 2, device="tpu")
    graph, view = captured(lambda: work(flat, grid, out))
    for _ in range(2):
        given = torch.randn(6), torch.randn(3, 2), torch.randn(2, 3)
        for static, values in zip((flat, grid, out), given, strict=True):
            static.copy_(values)
        graph.replay()
        assert_close((view, out), (work(*given), given[2]))


def test_a_storage_may_change_its_type_or_padding_between_replays():
    x = torch.zeros(5).to("tpu")
    graph, y = captured(lambda: x.mul_(2) + 1)
    graph.replay()
    x.view(torch.int32).copy_(torch.full((5,), 1.5).view(torch.int32))
    graph.replay()
    assert y.tolist() == [4] * 5
    with torch.tpu.padding(torch.tpu.Padding.FORCE):
        # The graph is not compiled again. A small program takes the padding from its input.
        x.add_(1)
        assert counts(graph.replay) in ((0, 2, 0), (0, 2, 1))  # Another test may have compiled it.
        x.add_(1)
        assert counts(graph.replay) == (0, 2, 0)
    assert y.tolist() == [19] * 5
    x.resize_(9)
    with pytest.raises(RuntimeError, match="resized"):
        graph.replay()


@pytest.mark.usefixtures("unpadded")
def test_two_graphs_take_turns_and_keep_what_pytorch_frees():
    gc.collect()
    allocated = torch.tpu.memory_allocated()
    x, scale = on_tpu(1.0, 2.0), [on_tpu(10.0)]
    first, between = captured(lambda: [x * scale.pop()])
    second, y = captured(lambda: x.add_(between.pop()) * 1)
    for _ in range(2):
        first.replay()
        second.replay()
    assert y.tolist() == [121, 242]
    first.reset()
    del second
    assert torch.tpu.memory_allocated() == allocated + x.nbytes + y.nbytes


def test_host_data_that_stays_the_same_is_a_constant():
    x, host = on_tpu(1.0, 2.0), torch.tensor([3.0, 4.0])
    graph, (y, z) = captured(lambda: (x[[1, 0]] * host.to("tpu"), host.to("tpu")))
    for _ in range(2):
        graph.replay()
        assert (y.tolist(), z.tolist()) == ([6, 4], [3, 4])
        z.add_(1)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, host: x.copy_(host),
        lambda x, host: x + (host * 2).double().to("tpu"),
        lambda x, host: x + torch.as_tensor(host.numpy(), device="tpu"),
        lambda x, host: x * host[0],
    ],
    ids=["copied", "computed", "numpy", "number"],
)
def test_a_replay_refuses_once_a_cpu_tensor_of_its_block_has_changed(use):
    x, host = on_tpu(1.0, 2.0), torch.tensor([3.0, 4.0])
    graph, _ = captured(lambda: use(x, host))
    graph.replay()
    host.numpy()[0] = 5
    with pytest.raises(RuntimeError, match="has changed since the capture"):
        graph.replay()


def test_work_on_the_cpu_matters_to_a_replay_only_if_it_reaches_the_device():
    x, calls = on_tpu(1.0, 2.0), torch.zeros(2)
    graph, _ = captured(lambda: (calls.add_(torch.rand(2)), x.add_(1)))
    calls.zero_()
    graph.replay()
    assert x.tolist() == [2, 3]
    graph, _ = captured(lambda: x + torch.randn(2).to("tpu"))
    with pytest.raises(RuntimeError, match="drew random numbers on the CPU"):
        graph.replay()


library = torch.library.Library("graphs", "DEF")
library.define("jittered(Tensor x) -> Tensor")
decomposition_table[torch.ops.graphs.jittered.default] = lambda x: x + torch.rand_like(x)


@pytest.mark.usefixtures("unpadded")
def test_decompositions_and_compiled_functions_are_captured():
    compiled, x = torch.compile(lambda x: x.cos() * 2), on_tpu(0.0, 0.0, 0.0)
    compiled(x)
    graph, (y, z) = captured(lambda: (compiled(x), torch.ops.graphs.jittered(x)))
    values = torch.randn(3)
    x.copy_(values)
    torch.manual_seed(4)
    assert counts(graph.replay)[:2] == (0, 1)
    torch.manual_seed(4)
    assert_close((y, z), (values.cos() * 2, x + torch.rand_like(x)))


def in_a_thread(function):
    errors = []

    def run():
        try:
            function()
        except RuntimeError as error:
            errors.append(error)

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    raise errors[0]


REFUSED = {
    "item": (lambda x: x.sum().item(), "reading a tensor on the host"),
    "cpu": (lambda x: x.cpu(), "reading a tensor on the host"),
    "nonzero": (lambda x: x.nonzero(), "aten::nonzero, which depends on data"),
    "fallback": (lambda x: torch.linalg.eigvals(x.diag()), "CPU kernel"),
    "synchronize": (lambda x: torch.tpu.synchronize(), "waiting for the device"),
    "event": (lambda x: torch.tpu.Event(enable_timing=True).record(), "timing it"),
    "pinned": (lambda x: x.copy_(torch.ones(2).pin_memory()), "pinned memory"),
    "seed": (lambda x: (torch.manual_seed(1), torch.rand_like(x)), "was seeded"),
    "device": (lambda x: torch.ones(2, device="tpu:1"), "another device"),
    "thread": (lambda x: in_a_thread(x.zero_), "another thread"),
    "capture": (lambda x: torch.tpu.TPUGraph().capture_begin(), "already being captured"),
}


@pytest.mark.parametrize(("action", "message"), REFUSED.values(), ids=REFUSED)
def test_what_cannot_be_replayed_raises_at_its_line(action, message):
    x, graph = on_tpu(1.0, 2.0), torch.tpu.TPUGraph()
    with torch.tpu.graph(graph):
        x.add_(1)
        with pytest.raises(RuntimeError, match=message):
            action(x)
    assert x.tolist() == [1, 2]
    graph.replay()
    assert x.tolist() == [2, 3]


@pytest.mark.parametrize(
    "make",
    [
        torch.tpu.TPUGraph,
        pytest.param(lambda: torch.accelerator.Graph(), marks=needs_accelerator_graphs),
    ],
)
@pytest.mark.usefixtures("unpadded")
def test_a_graph_says_when_it_is_used_out_of_order(make):
    x, graph = on_tpu(1.0, 2.0), make()
    for action in (graph.replay, graph.instantiate, graph.pool):
        with pytest.raises(RuntimeError, match="holds no capture"):
            action()
    with pytest.raises(RuntimeError, match="not being captured"):
        graph.capture_end()
    for expected in ([2, 3], [3, 4]):
        graph.capture_begin()
        x.add_(1)
        graph.capture_end()
        with pytest.raises(RuntimeError, match="already holds"):
            graph.capture_begin()
        with pytest.raises(RuntimeError, match="a replay is not possible"):
            captured(graph.replay)
        graph.replay()
        graph.reset()
        assert x.tolist() == expected
    graph.capture_begin()
    graph.capture_end()
    assert counts(graph.replay) == (0, 0, 0)
    graph.reset()
    graph.capture_begin()
    x.add_(1)
    del graph, action
    assert (torch.tpu.is_current_stream_capturing(), x.tolist()) == (False, [3, 4])


def test_a_block_that_raises_leaves_no_graph_and_no_change():
    x, graph = on_tpu(1.0, 2.0), torch.tpu.TPUGraph()
    with pytest.raises(ZeroDivisionError), torch.tpu.graph(graph, stream=torch.tpu.Stream()):
        x.add_(1).add_(1 / 0)
    assert (x.tolist(), torch.tpu.current_stream()) == ([1, 2], torch.tpu.default_stream())
    with pytest.raises(RuntimeError, match="holds no capture"):
        graph.replay()


def test_a_bad_batch_raises_and_leaves_the_weights():
    model = nn.Embedding(4, 2)
    moved, tokens = copy.deepcopy(model).to("tpu"), on_tpu(0, 1)
    on_cpu, on_device = ((m, torch.optim.SGD(m.parameters(), lr=0.5)) for m in (model, moved))
    graph, loss = captured(lambda: train_step(*on_device, tokens))
    tokens.copy_(torch.tensor([0, 7]))
    graph.replay()
    for _ in range(2):
        with pytest.raises(IndexError):
            loss.item()
    # Here the fault is in the eager work that makes the batch.
    tokens.copy_(on_tpu(0, 1)[on_tpu(0, 5)])
    with pytest.raises(IndexError):
        graph.replay()
    tokens.copy_(torch.tensor([2, 3]))
    graph.replay()
    assert_close(loss, train_step(*on_cpu, torch.tensor([2, 3])))
    assert_close(moved.weight, model.weight)


def test_a_cache_is_written_in_place_and_raises_after_a_bad_position():
    cache, position = torch.zeros(64, 256).to("tpu"), on_tpu(3)
    graph, total = captured(lambda: cache.index_fill_(0, position, 1).sum())
    graph.replay()
    assert total.item() == 256
    position.fill_(64)
    graph.replay()
    with pytest.raises(IndexError):
        torch.tpu.synchronize()
    cache.zero_()
    position.fill_(1)
    graph.replay()
    assert cache.sum(1).nonzero().tolist() == [[1]]


@pytest.mark.usefixtures("unpadded")
def test_graphed_callables_train_within_an_eager_step():
    def head(x, extra):
        return {"y": x.tanh() * extra["scale"], "best": x.argmax()}

    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2))
    moved = copy.deepcopy(model).to("tpu")
    samples = (
        (torch.zeros(5, 3).to("tpu"),),
        (torch.zeros(5, 2).to("tpu").requires_grad_(), {"scale": on_tpu(0.0)}),
    )
    graphed = torch.tpu.make_graphed_callables((moved, head), samples, num_warmup_iters=0)

    def accumulate(model, head, x):
        result = head(model(x), {"scale": x[0, :1]})
        result["y"].sum().backward()
        return result

    for x in torch.randn(3, 5, 3):
        assert_close(accumulate(*graphed, x.to("tpu")), accumulate(model, head, x))
        assert_close([p.grad for p in moved.parameters()], [p.grad for p in model.parameters()])
    assert counts(lambda: moved(*samples[0]))[1:] == (2, 0)
    earlier = moved(x.to("tpu")).sum()
    moved(x.to("tpu"))
    with pytest.raises(RuntimeError, match="called again"):
        earlier.backward()
    with pytest.raises(RuntimeError, match=r"size \[5, 3\]"):
        moved(x[:1].to("tpu"))
    assert_close(moved.eval()(x[:1].to("tpu")), model(x[:1]))


def test_graphs_are_verified_and_outlive_their_group_and_survive_exit():
    result = run_script(
        """
        import torch, torch.distributed as dist
        assert not torch.tpu.is_current_stream_capturing() and not torch.tpu.is_initialized()
        dist.init_process_group("tpu_dist", store=dist.HashStore(), rank=0, world_size=1)
        x, graph = torch.ones(2, 2).to("tpu"), torch.tpu.TPUGraph()
        with torch.tpu.graph(graph):
            x[0].add_(torch.sinc(x[1] - 1))
            dist.all_reduce(x)
        graph.replay()
        graph.replay()
        dist.destroy_process_group()
        try:
            graph.replay()
        except RuntimeError as error:
            print(error)
        print(x.tolist())
        unfinished = torch.tpu.TPUGraph()
        unfinished.capture_begin()
        x.add_(1)
        """,
        TORCH_TPU_VERIFY="1",
    )
    assert result.returncode == 0, result.stderr
    refusal, values = result.stdout.splitlines()
    assert refusal.endswith("a process group that has been destroyed")
    assert values == "[[3.0, 3.0], [1.0, 1.0]]"


def deep_model(layers):
    torch.manual_seed(0)
    blocks = [[nn.Linear(6, 6), nn.LayerNorm(6), nn.Dropout(0.25)] for _ in range(layers)]
    model = nn.Sequential(nn.Embedding(5, 6), *(part for block in blocks for part in block))
    return model.to("tpu"), torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)


@pytest.mark.usefixtures("unpadded")
def test_equal_layers_of_a_graph_share_programs_and_a_bad_batch_changes_none_of_them():
    tokens = on_tpu(0, 3, 4)
    (model, optimizer), (eager, eager_optimizer) = deep_model(24), deep_model(24)
    train_step(model, optimizer, tokens)
    graph, _ = captured(lambda: train_step(model, optimizer, tokens))
    with torch.tpu.capture_programs() as programs:
        graph.replay()
    assert 3 * len(programs) < 2 * sum(program.launches for program in programs)
    tokens.copy_(torch.tensor([0, 5, 4]))
    graph.replay()
    with pytest.raises(IndexError):
        torch.tpu.synchronize()
    tokens.copy_(torch.tensor([0, 3, 4]))

    torch.manual_seed(0)
    for _ in range(2):
        train_step(eager, eager_optimizer, tokens)
    assert_close(list(model.parameters()), list(eager.parameters()))


def test_a_graph_that_does_not_fit_whole_runs_in_pieces():
    script = """
        import torch

        def spread(x):
            # XLA starts all of these at once, and eager code holds one at a time.
            sorts = [(x[:, None] * x * scale).sort().values.amax(0) for scale in range(1, 9)]
            return torch.stack(sorts) + torch.rand_like(x) * x[x.long()]

        x, graph = torch.linspace(0, 9, 512).to("tpu"), torch.tpu.TPUGraph()
        with torch.tpu.graph(graph):
            result = spread(x)
        torch.manual_seed(0)
        graph.replay()
        torch.tpu.synchronize()
        print(torch.tpu.stats()["compiles"] > 1)
        torch.manual_seed(0)
        print(torch.equal(result, spread(x)))
    """
    result = run_script(script, TORCH_TPU_MEMORY_LIMIT="6MiB")
    assert result.stdout.split() == ["True", "True"], result.stderr
