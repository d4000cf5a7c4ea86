"""What scripts written for CUDA do beyond ops."""

import copy
import json

import humanize
import pytest
import torch
import torch.distributions as D
import torch.nn.functional as F
from parity import assert_matches_cpu, run_script
from torch import nn
from torch.testing import assert_close

slow = pytest.mark.slow


def on_both(function, model, **tolerance):
    """Compare a function of a model and a device."""
    results = []
    for device in ("cpu", "tpu"):
        torch.manual_seed(1)
        results.append(function(copy.deepcopy(model).to(device), device))
    assert_close(results[1], results[0], check_device=False, **tolerance)


def gradients(model, loss):
    loss.backward()
    return loss, [p.grad for p in model.parameters()]


def test_channels_last_under_autocast():
    def train(model, device):
        x = torch.randn(2, 3, 8, 8).to(device, memory_format=torch.channels_last)
        with torch.autocast(device, torch.bfloat16):
            y = model.to(memory_format=torch.channels_last)(x)
        return y, y.stride(), gradients(model, y.float().square().mean())

    on_both(train, nn.Conv2d(3, 4, 3), rtol=1.6e-2, atol=1e-3)


def test_pinned_batches_from_workers_move_without_blocking():
    data = torch.arange(16.0).view(8, 2)
    total = 0
    for batch in torch.utils.data.DataLoader(data, 4, num_workers=1, pin_memory=True):
        assert batch.is_pinned()
        total = total + batch.to("tpu", non_blocking=True)
        batch.zero_()
    result = total.to("cpu", non_blocking=True)
    torch.tpu.synchronize()
    assert_close(result, data[:4] + data[4:])
    assert not data.is_pinned()
    assert data.pin_memory()[1:].is_pinned()


def test_the_default_device_and_inference_mode():
    torch.set_default_device("tpu")
    try:
        model = nn.Linear(4, 2)
        with torch.inference_mode():
            y = model(torch.tensor([[1.0, 2, 3, 4]])).add_(torch.arange(2))
    finally:
        torch.set_default_device(None)
    assert (y.is_tpu, y.is_inference()) == (True, True)
    assert_close(y.cpu(), model.cpu()(torch.tensor([[1.0, 2, 3, 4]])).detach() + torch.arange(2))


def test_clipping_and_averaged_models():
    def train(model, device):
        utilities = torch.optim.swa_utils
        mean = utilities.AveragedModel(model)
        moving = utilities.AveragedModel(model, multi_avg_fn=utilities.get_ema_multi_avg_fn(0.5))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            gradients(model, model(torch.randn(2, 4).to(device)).square().sum())
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5, "inf", error_if_nonfinite=True)
            nn.utils.clip_grad_value_(model.parameters(), 0.3)
            optimizer.step()
            mean.update_parameters(model)
            moving.update_parameters(model)
        return norm, mean.state_dict(), moving.state_dict()

    on_both(train, nn.Linear(4, 2))


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, gradient):
        return 3 * context.saved_tensors[0] ** 2 * gradient


def test_double_backward_through_custom_functions_and_hooks():
    def penalty(model, device):
        x = torch.randn(2, 2, 5).to(device).requires_grad_()
        model[0].weight.register_hook(lambda gradient: gradient * 2)
        model[1].register_forward_hook(lambda _module, _inputs, y: Cube.apply(y))
        model[2].register_full_backward_hook(lambda _module, into, _out: (into[0] / 2,))
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return gradients(model, slope.square().mean())

    model = nn.Sequential(nn.Conv1d(2, 2, 3), nn.LayerNorm(3), nn.GELU())
    on_both(penalty, model, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:Anomaly", "ignore:Error detected")
def test_anomaly_mode_names_the_function():
    x = torch.zeros(2, device="tpu", requires_grad=True)
    with torch.autograd.detect_anomaly(), pytest.raises(RuntimeError, match=r"SqrtBackward0.* nan"):
        (x.sqrt() * 0).sum().backward()


def test_torch_func():
    def transforms(w, x):
        def loss(w, x):
            return (x @ w).tanh().square().sum()

        per_sample = torch.func.vmap(torch.func.grad(loss), (None, 0))(w, x)
        return per_sample, torch.func.hessian(loss)(w, x), torch.func.jvp(loss, (w, x), (w, x))

    assert_matches_cpu(transforms, torch.randn(3, 2), torch.randn(4, 3))


@torch.library.custom_op("habits::scaled", mutates_args=())
def scaled(x: torch.Tensor, by: float) -> torch.Tensor:
    return x.sin() * by


scaled.register_fake(lambda x, by: torch.empty_like(x))
scaled.register_autograd(lambda _context, gradient: (gradient * 7, None))


def test_a_custom_op_runs_its_own_code_on_the_device():
    assert_matches_cpu(lambda x: scaled(x, 2.0) + 1, torch.randn(3), gradients=True)


FAMILIES = {
    "Normal": lambda a, b: D.Normal(a, b),
    "Categorical": lambda a, b: D.Categorical(logits=a * b),
    "Gamma": D.Gamma,
    "Beta": D.Beta,
    "Dirichlet": lambda a, b: D.Dirichlet(a + b),
    "StudentT": D.StudentT,
    "Poisson": lambda a, b: D.Poisson(a + b),
    "Binomial": lambda a, b: D.Binomial(5, logits=a - b),
    "VonMises": D.VonMises,
    "MultivariateNormal": lambda a, b: D.MultivariateNormal(a, b.diag()),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[slow] * (i > 1)) for i, n in enumerate(FAMILIES)]
)
def test_a_distribution_samples_and_scores(name):
    a, b = torch.rand(2, 3) + 0.5
    family = FAMILIES[name]
    drawn = family(a.tpu(), b.tpu()).sample((4,)).cpu()
    assert_matches_cpu(
        lambda a, b: family(a, b).log_prob(drawn.to(a.device)),
        a,
        b,
        gradients=True,
        rtol=1e-4,
        atol=1e-4,
    )


@pytest.mark.parametrize("training", [pytest.param(True, marks=slow), False])
def test_nn_transformer_with_padding_masks(training):
    def run(model, device):
        source, target = torch.randn(2, 5, 16).to(device), torch.randn(2, 4, 16).to(device)
        padding = torch.tensor([[False] * 5, [False] * 3 + [True] * 2]).to(device)
        causal = model.generate_square_subsequent_mask(4, device)
        with torch.set_grad_enabled(training):
            memory = model.train(training).encoder(source, src_key_padding_mask=padding)
            y = model.decoder(target, memory, causal, memory_key_padding_mask=padding)
        return gradients(model, y.sin().mean()) if training else (y, memory)

    on_both(
        run, nn.Transformer(16, 2, 1, 1, 32, dropout=0.0, batch_first=True), rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize("kind", [nn.LSTM, pytest.param(nn.GRU, marks=slow)])
def test_packed_sequences_into_ctc(kind):
    def train(model, device):
        lengths, x = torch.tensor([3, 4]), torch.randn(4, 2, 3).to(device)
        packed, _ = model(nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))
        scores = nn.utils.rnn.pad_packed_sequence(packed)[0].log_softmax(2)
        labels = torch.tensor([[1, 2], [3, 3]]).to(device)
        return gradients(model, F.ctc_loss(scores, labels, lengths, torch.tensor([1, 2])))

    on_both(train, kind(3, 2, bidirectional=True))


@pytest.mark.parametrize("module", [torch.tpu, torch.accelerator])
def test_streams_and_timed_events(module):
    stream, event = (
        (torch.tpu.Stream, torch.tpu.Event) if module is torch.tpu else (torch.Stream, torch.Event)
    )
    side, start, end, plain = (
        stream(),
        event(enable_timing=True, blocking=True),
        event(enable_timing=True),
        event(),
    )
    x = torch.ones(64, 64, device="tpu")
    start.record()
    side.wait_stream(module.current_stream())
    with torch.tpu.stream(side) if module is torch.tpu else side:
        assert module.current_stream() == side != torch.tpu.default_stream()
        (y := x @ x).record_stream(side)
        plain.record()
    assert module.current_stream() == torch.tpu.default_stream()
    module.current_stream().wait_event(plain)
    end.record()
    end.synchronize()
    assert (end.query(), plain.query(), side.query()) == (True, True, True)
    assert start.elapsed_time(end) == -end.elapsed_time(start) > 0
    assert y[0, 0] == 64
    with pytest.raises((RuntimeError, ValueError), match="enable_timing"):
        start.elapsed_time(plain)


def test_the_profiler_shows_launches_and_compiles_beside_their_ops(tmp_path):
    x = torch.ones(37, 37).tpu()
    with torch.profiler.profile() as profile:
        with torch.tpu.profiler.named_scope("square"):
            y = x @ x
        y.cpu()
        x.exp_()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = {
        e["name"]: e for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    }
    order = ["square", "aten::mm", "tpu::compile(aten::mm)", "tpu::launch(aten::mm)"]
    order += ["aten::exp_", "tpu::launch(aten::exp_)"]
    assert sorted(order, key=lambda name: events[name]["ts"]) == order
    assert events["tpu::launch(aten::mm)"]["tid"] != events["aten::mm"]["tid"]
    assert "tpu::launch" in profile.key_averages().table()


def test_the_profilers_table_has_the_devices_time_and_memory():
    x = torch.ones(32, 32).tpu()
    with torch.profiler.profile(profile_memory=True) as profile:
        (x @ x).cpu()
    rows = {row.key: row for row in profile.key_averages()}
    launch = rows["tpu::launch(aten::mm)"]
    assert (launch.self_device_time_total > 0, launch.self_cpu_time_total) == (True, 0)
    assert rows["aten::mm"].self_device_memory_usage == x.nbytes
    assert sum(row.self_device_memory_usage for row in rows.values()) == 0
    table = profile.key_averages().table(sort_by="self_device_time_total")
    assert all(title in table for title in ("Self TPU", "TPU Mem", "Self TPU time total"))


@pytest.mark.usefixtures("unpadded")
def test_the_smaller_names_of_torch_cuda():
    x = torch.ones(1 << 20).tpu()
    del x
    torch.tpu.reset_max_memory_allocated()
    assert torch.tpu.max_memory_allocated() == torch.tpu.memory_allocated()
    allocated = humanize.naturalsize(torch.tpu.memory_allocated(), binary=True).split()
    assert torch.tpu.memory_summary().splitlines()[1].split() == ["Allocated", *allocated * 2]
    assert torch.tpu.get_device_capability() >= (8, 0)
    pinned = torch.ones(2).pin_memory()
    torch.accelerator.empty_host_cache()
    assert (pinned.is_pinned(), pinned.tolist()) == (True, [1, 1])
    with pytest.raises(torch.tpu.OutOfMemoryError):
        torch.empty(1 << 39, dtype=torch.uint8, device="tpu")


@pytest.mark.parametrize("wait", [torch.Tensor.item, torch.nonzero])
def test_the_sync_debug_mode_finds_each_wait(wait):
    x = torch.ones(1).tpu()
    try:
        torch.tpu.set_sync_debug_mode("warn")
        with pytest.warns(UserWarning, match="synchronizing tpu operation"):
            wait(x)
        torch.tpu.set_sync_debug_mode(2)
        with pytest.raises(RuntimeError, match="synchronizing tpu operation"):
            wait(x.add_(1))
        with pytest.raises(RuntimeError, match="synchronizing tpu operation"):
            torch.tpu.synchronize()
        with pytest.raises(RuntimeError, match="must be 0 to 2"):
            torch.tpu.set_sync_debug_mode("loud")
        assert torch.tpu.get_sync_debug_mode() == 2
    finally:
        torch.tpu.set_sync_debug_mode("default")
    assert x.item() == 2


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.RNN, nn.GRUCell, nn.LSTMCell])
def test_forward_derivatives_of_recurrent_layers(kind):
    layer = kind(3, 4)

    def derivatives(x):
        moved = copy.deepcopy(layer).to(x.device)
        # The CPU's own LSTM kernel has no forward derivative.
        with torch.backends.mkldnn.flags(enabled=False):
            return torch.func.jvp(moved, (x,), (x.cos(),))

    assert_matches_cpu(derivatives, torch.randn(2, 3))


@pytest.mark.usefixtures("unpadded")
def test_programs_carry_op_names_and_scopes():
    scope = torch.tpu.profiler.named_scope
    with torch.tpu.capture_programs() as programs, scope("outer"), scope('a "quoted"\nname'):
        assert torch.ones(2).tpu().neg().tolist() == [-1, -1]
    assert r'loc("outer/a \"quoted\"\nname/aten::neg")' in programs[0].stablehlo


@pytest.mark.usefixtures("unpadded")
def test_a_scope_may_repeat_a_name():
    scope = torch.tpu.profiler.named_scope
    with torch.tpu.capture_programs() as programs, scope("a"), scope("b"):
        with scope("a"):
            x = torch.ones(2).tpu().abs()
        with scope("c"):
            assert x.neg().tolist() == [-1, -1]
    assert 'loc("a/b/c/aten::neg")' in programs[0].stablehlo


@pytest.mark.usefixtures("unpadded")
def test_eager_modes():
    modes, x = torch.tpu.EagerMode, torch.ones(2).tpu()
    assert torch.tpu.eager_mode is modes.DEFER_AND_FUSE
    with torch.tpu.set_eager_mode(modes.DEFER_NEVER):
        (x + 1).sin()
        assert torch.tpu.stats()["launches"] == 2
        torch.tpu.eager_mode = modes.DEFER_NEVER_AND_LAUNCH_BLOCKING
        with pytest.raises(IndexError):
            x[torch.tensor([5])]
    assert torch.tpu.eager_mode is modes.DEFER_AND_FUSE


def test_a_script_for_googles_package():
    result = run_script(
        """
        import os, torch, torch_tpu
        from torch.tpu.distributed import spmd_safe
        print(torch_tpu.__name__, torch.tpu.eager_mode.name)
        """,
        TORCH_TPU_DEFER_AND_FUSE="0",
    )
    assert result.stdout == "torchtpu DEFER_NEVER\n", result.stderr


@pytest.mark.usefixtures("unpadded")
def test_compiler_options_reach_xla_and_nest():
    x, options = torch.ones(3).tpu(), torch.tpu.compiler.custom_compiler_options
    with (
        options({"xla_backend_optimization_level": 1}),
        options({"xla_cpu_enable_fast_math": False}),
    ):
        with torch.tpu.capture_programs() as programs:
            assert (x + 1).tolist() == [2] * 3
        with (
            options({"xla_no_such_option": "1"}),
            pytest.raises(RuntimeError, match="no_such_option"),
        ):
            (x + 1).cpu()
    assert len(programs[0].options) == 2
    assert (x + 1).tolist() == [2] * 3


@pytest.mark.parametrize(
    "wrap", [lambda function: function, torch.compile(backend="tpu")], ids=["eager", "compiled"]
)
@pytest.mark.usefixtures("unpadded")
def test_an_optimization_barrier(wrap):
    @wrap
    def function(x):
        with torch.tpu.profiler.named_scope("kept"):
            return torch.mul(*torch.tpu.ops.optimization_barrier([x.t() * 2, x + 1]))

    with torch.tpu.capture_programs() as programs:
        assert_matches_cpu(function, torch.randn(3, 3), gradients=True)
    assert any("stablehlo.optimization_barrier" in program.stablehlo for program in programs)
    assert any('loc("kept/aten::add")' in program.stablehlo for program in programs)
