import copy

import pytest
import torch
import torch.nn.functional as F
import torchvision
from gpt import GPT, Config, train_step
from parity import assert_matches_cpu, run_script
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM

SMALL = Config(layers=2, width=32, heads=2, length=16, vocabulary=64)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def compiled_on_tpu(function, **options):
    """Return a function that is compiled for `tpu` inputs, and runs as it is for others."""
    compiled = torch.compile(function, **{"fullgraph": True, **options})
    return lambda x, *rest: (compiled if x.is_tpu else function)(x, *rest)


def counted(name, function, *arguments):
    torch.tpu.synchronize()
    torch.tpu.reset_stats()
    function(*arguments)
    torch.tpu.synchronize()
    return torch.tpu.stats()[name]


@pytest.mark.slow
def test_gpt_follows_the_cpu_for_fourteen_steps():
    config = Config()
    model, batches = GPT(config), torch.randint(50, (14, 8, config.length + 1))

    def losses(model, device):
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
        return [train_step(model, optimizer, batch.to(device)).item() for batch in batches]

    actual = losses(torch.compile(copy.deepcopy(model).to("tpu")), "tpu")
    assert actual[-1] == pytest.approx(losses(model, "cpu")[-1], abs=1e-3)


@pytest.mark.slow
def test_resnet_trains_and_keeps_its_running_statistics():
    model, images = torchvision.models.resnet18(num_classes=10), torch.randn(8, 3, 64, 64)

    def trained(model, wrap, device):
        F.cross_entropy(wrap(model)(images.to(device)), torch.arange(8).to(device)).backward()
        return model.fc.weight.grad.cpu(), [buffer.cpu() for buffer in model.buffers()]

    actual = trained(copy.deepcopy(model).to("tpu"), torch.compile, "tpu")
    torch.testing.assert_close(actual, trained(model, lambda m: m, "cpu"), rtol=0, atol=1e-3)


@pytest.mark.slow
def test_smollm_runs_its_captured_graph_at_every_token():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, num_hidden_layers=3)
    prompt = torch.randint(1000, 5000, (1, 8))

    def generate():
        options = {"cache_implementation": "static", "disable_compile": True, "eos_token_id": None}
        return model.generate(prompt.to(model.device), max_new_tokens=10, **options).tolist()

    expected = generate()
    model.to("tpu").forward = torch.compile(model.forward, fullgraph=True)
    assert generate() == expected
    with torch.profiler.profile() as profile:
        assert generate() == expected
    calls = {event.key: event.count for event in profile.key_averages()}
    assert (calls["torchtpu::graph"], calls.get("aten::mm")) == (10, None)


@pytest.mark.usefixtures("unpadded")
def test_a_later_call_is_one_op_and_joins_pending_work():
    function = torch.compile(lambda x, w: (x @ w).relu().softmax(1).sum(0) * 2)
    x, w = torch.randn(2, 5, 5).to("tpu")
    function(x, w)
    assert counted("ops", function, x, w) == 1
    assert counted("launches", lambda: function(x.sin(), w).cos().cpu()) == 1


@pytest.mark.parametrize("mode", [None, "default", "reduce-overhead", "max-autotune"])
@pytest.mark.parametrize("backend", [{}, {"backend": "tpu"}, {"backend": "inductor"}], ids=str)
def test_the_backends_and_modes_of_cuda_scripts_are_accepted(backend, mode):
    function = torch.compile(lambda x: x.sin() + 1, mode=mode, **backend)
    x = torch.zeros(3).to("tpu")
    assert function(x).tolist() == [1, 1, 1]
    assert counted("ops", function, x) == 1


def test_an_unknown_mode_lists_the_choices():
    with pytest.raises(RuntimeError, match="reduce-overhead"):
        torch.compile(lambda x: x + 1, backend="tpu", mode="fast")(torch.ones(2, device="tpu"))


def test_a_cpu_model_keeps_inductor(monkeypatch):
    from torch._inductor import compile_fx

    seen = []
    monkeypatch.setattr(compile_fx, "compile_fx", lambda graph, *_, **__: seen.append(1) or graph)
    function = torch.compile(lambda x: x.sin() + 1)
    function(torch.zeros(3).to("tpu"))
    assert not seen
    assert function(torch.zeros(3)).tolist() == [1, 1, 1]
    assert seen


def mutates(x, y):
    x[1:].mul_(2).add_(y[1:])
    y.t().sub_(1)
    return x.sum(), x


def with_branches(x, y):
    return torch.cond(x.sum() > 0, lambda x, y: x.sin() @ y, lambda x, y: x.cos() + y, (x, y))


def with_a_loop(x, y):
    count = torch.zeros((), dtype=torch.int64, device=x.device)
    return torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, (x @ y).tanh()), (count, x))


def with_a_break(x, y):
    z = x @ y
    return z.exp() if z.sum().item() > 0 else z.sin()


CASES = {
    "mutation": (mutates, {}, False),
    "views as outputs": (lambda x, y: (x.t()[1:], (z := x * y)[0], z.view(-1), z), {}, True),
    "raw strides": (lambda x, y: (x[1:] * 2).as_strided((2, 2), (1, 3), 1) + y[0, 0], {}, True),
    "several results": (lambda x, y: (*x.max(0), *y.split(3), x.sort().values), {}, True),
    "a constant": (lambda x, y: x * torch.tensor([1.0, 2, 3, 4], device=x.device) + y, {}, True),
    "the host": (lambda x, y: (x.sin().cpu() * 2).to(y.device) + y * torch.tensor(3), {}, True),
    "dtypes": (lambda x, y: (x.half() + 1, x.double().exp(), torch.complex(x, y) ** 2), {}, False),
    "cond": (with_branches, {}, True),
    "while_loop": (with_a_loop, {}, False),
    "a graph break": (with_a_break, {"fullgraph": False}, True),
    "sizes from data": (lambda x, y: x[x > 0].sum() + y.nonzero().sum(), {}, False),
    "dynamic": (lambda x, y: (x @ y)[:, -1].reshape(-1) / x.shape[0], {"dynamic": True}, True),
    "checkpoint": (lambda x, y: checkpoint(torch.mm, x.sin(), y, use_reentrant=False), {}, True),
}


@pytest.mark.parametrize(("function", "options", "gradients"), CASES.values(), ids=CASES)
def test_matches_cpu(function, options, gradients):
    function, x, y = compiled_on_tpu(function, **options), torch.randn(4, 4), torch.randn(4, 4)
    for sign in (1, -1):
        assert_matches_cpu(function, sign * x, y, gradients=gradients)


def test_outputs_alias_as_they_do_eagerly():
    x = torch.zeros(2, 3).to("tpu")
    row, y, column = torch.compile(lambda x: (x[1], y := x + 1, y[:, 2]))(x)
    row.fill_(5)
    column.fill_(7)
    assert (x.tolist(), y.tolist()) == ([[0, 0, 0], [5, 5, 5]], [[1, 1, 7], [1, 1, 7]])


def test_an_output_may_be_changed_in_place_before_the_backward_pass():
    linear = compiled_on_tpu(lambda x, w: F.linear(x, w).view(-1))
    inputs = torch.randn(2, 3, 4), torch.randn(5, 4)
    assert_matches_cpu(lambda x, w: linear(x, w).relu_(), *inputs, gradients=True)


@torch.library.custom_op("tests::halved", mutates_args=())
def halved(x: torch.Tensor) -> torch.Tensor:
    halved.calls += 1
    return x / 2


halved.register_fake(torch.empty_like)
halved.register_autograd(lambda _, grad: halved(grad))


def test_a_custom_op_runs_at_every_call_between_compiled_parts():
    def function(x, w):
        return F.layer_norm(halved(F.layer_norm(x, [4], w).max(0).values * x), [4], halved(w))

    halved.calls, function = 0, compiled_on_tpu(function)
    for _ in range(2):
        assert_matches_cpu(function, torch.randn(3, 4), torch.randn(4), gradients=True)
    assert halved.calls == 2 * 2 * 4


@pytest.mark.parametrize("devices", [("cpu", "tpu"), ("tpu", "cpu")], ids="<-".join)
def test_a_graph_may_copy_between_the_host_and_the_device(devices):
    target, source = (torch.ones(3, device=device) for device in devices)
    torch.compile(lambda a, b: a[1:].copy_(b[1:] * 2), backend="tpu")(target, source)
    assert target.tolist() == [1, 2, 2]


@pytest.mark.usefixtures("unpadded")
def test_a_mutated_input_is_donated():
    x = torch.zeros(8, 3).to("tpu")
    with torch.tpu.capture_programs() as programs:
        torch.compile(lambda x: x[2].add_(1).sum())(x)
    assert "tensor<8x3xf32> {tf.aliasing_output" in programs[-1].stablehlo
    assert x.sum(1).tolist() == [0, 0, 3, 0, 0, 0, 0, 0]


def test_draws_are_new_at_each_call_and_follow_the_seed():
    function = torch.compile(lambda: torch.rand(50, device="tpu") + torch.randn(50, device="tpu"))
    torch.manual_seed(3)
    first, second = function(), function()
    torch.manual_seed(3)
    assert torch.equal(function(), first)
    assert not torch.equal(second, first)


def test_a_checkpointed_dropout_has_the_same_mask_in_both_passes():
    x = torch.ones(200, device="tpu", requires_grad=True)
    y = torch.compile(lambda x: checkpoint(lambda x: F.dropout(x * x), x, use_reentrant=False))(x)
    y.sum().backward()
    assert 50 < y.count_nonzero() < 150
    assert torch.equal(x.grad, 2 * y)


def test_autocast_applies_as_it_does_eagerly():
    model, x = GPT(SMALL).to("tpu"), torch.randint(64, (2, 16)).to("tpu")
    with torch.autocast("tpu", torch.bfloat16):
        actual, expected = torch.compile(model)(x), model(x)
    assert actual.dtype == torch.bfloat16
    torch.testing.assert_close(actual.cpu(), expected.cpu())


@pytest.mark.usefixtures("first_sizes")
def test_dynamic_lengths_share_a_bucket():
    model = GPT(SMALL)
    compiled = torch.compile(copy.deepcopy(model).to("tpu"), dynamic=True)

    def check(length):
        tokens = torch.randint(64, (3, length))
        logits = compiled(tokens.to("tpu"))
        logits[:, -1].sum().backward()
        compiled.zero_grad()
        torch.testing.assert_close(logits.cpu(), model(tokens))

    compiles = [counted("compiles", check, length) for length in (9, 11, 13, 10, 14, 15, 12)]
    assert sum(compiles[3:]) == 0


@pytest.mark.usefixtures("first_sizes")
def test_a_cache_that_grows_compiles_for_each_bucket_alone():
    @torch.compile(dynamic=True)
    def grown(keys, values, x):
        keys, values = torch.cat([keys, x.sin()], 1), torch.cat([values, x.cos()], 1)
        return keys, values, F.scaled_dot_product_attention(x, keys, values)

    state = [torch.randn(2, size, 5) for size in (17, 17, 1)]
    on_tpu = [tensor.to("tpu") for tensor in state]
    for step in range(14):
        if step == 4:
            torch.tpu.reset_stats()
        state, on_tpu = grown.__wrapped__(*state), grown(*on_tpu)
        torch.testing.assert_close(on_tpu[2].cpu(), state[2])
    assert torch.tpu.stats()["compiles"] == 0


@pytest.mark.parametrize("foreach", [True, False])
@pytest.mark.usefixtures("first_sizes")
def test_a_compiled_optimizer_follows_the_cpu_and_settles(foreach):
    model, x = nn.Linear(4, 3), torch.randn(5, 4)

    def train(model, wrap):
        optimizer = torch.optim.AdamW(model.parameters(), lr=torch.tensor(0.1), foreach=False)
        if foreach:
            optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, foreach=True)
        step = wrap(optimizer.step)
        for index in range(8):
            if index == 4:
                torch.tpu.reset_stats()
            optimizer.zero_grad()
            model(x.to(model.bias.device)).square().sum().backward()
            step()
        assert torch.tpu.stats()["compiles"] == 0
        return [parameter.detach().cpu() for parameter in model.parameters()]

    actual = train(copy.deepcopy(model).to("tpu"), torch.compile)
    torch.testing.assert_close(actual, train(model, lambda step: step))


def test_an_index_out_of_range_raises():
    function = torch.compile(lambda x, index: x[index] * 2)
    with pytest.raises(IndexError):
        function(torch.ones(3).to("tpu"), torch.tensor([5]).to("tpu")).cpu()


def test_an_op_that_falls_back_is_counted_and_the_rest_stays_compiled():
    result = run_script(
        """
        import torch
        function = torch.compile(lambda x: (torch.linalg.eigvals(x.sin() * 2).real * 3).sum() + 1)
        x = torch.eye(3).to("tpu")
        function(x)
        torch.tpu.reset_stats()
        print(round(function(x).item(), 3), sum(torch.tpu.stats()["fallbacks"].values()))
        print(torch.tpu.stats()["ops"])
        """
    )
    assert result.stdout.split() == ["16.146", "1", "3"], result.stderr
