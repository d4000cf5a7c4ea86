"""A step that fails costs one batch: the loop ends with the tensors that it has on the CPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
from parity import run_script
from torch import nn

from conformance.loops import plugin

# A token and a label. The first step is bad, so that it is to make the optimizer's state.
BATCHES = [(9, 0), (1, 2), (9, 0), (2, 1), (3, 7), (4, 0), (0, 1)]


def train(device, step, *, options=None, wrap=lambda f: f):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, eps=1e-3, **options or {})
    scaler, logits_of, skipped = torch.amp.GradScaler(device), wrap(model), []
    for index, (token, label) in enumerate(BATCHES):

        def loss_of(token=token, label=label):
            tokens, labels = torch.tensor([[token, 0, 3], [1, label, 0]]).to(device)
            return F.cross_entropy(logits_of(tokens), labels)

        try:
            step(loss_of, optimizer, scaler)
        except IndexError:
            skipped.append(index)
    return skipped, model.state_dict(), optimizer.state_dict()["state"], scaler.get_scale()


def plain(loss_of, optimizer, _):
    optimizer.zero_grad()
    loss_of().backward()
    optimizer.step()


def with_closure(loss_of, optimizer, _):
    optimizer.zero_grad()
    optimizer.step(lambda: loss_of().backward())


def scaled(loss_of, optimizer, scaler):
    optimizer.zero_grad()
    scaler.scale(loss_of()).backward()
    scaler.step(optimizer)
    scaler.update()


def scaled_and_clipped(loss_of, optimizer, scaler):
    optimizer.zero_grad()
    scaler.scale(loss_of()).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)
    scaler.step(optimizer)
    scaler.update()


def accumulating(loss_of, optimizer, _):
    """Nothing clears the gradients after an error."""
    for _ in range(2):
        loss = loss_of()
        loss.backward()
        loss.item()
    optimizer.step()
    optimizer.zero_grad()


def failing_backward(loss_of, optimizer, _):
    optimizer.zero_grad()
    loss = loss_of()
    index = (loss.detach() > 1.3).long()[None]
    loss.register_hook(lambda grad: grad[None][index][0])
    loss.backward()
    optimizer.step()


@pytest.mark.parametrize(
    ("step", "options"),
    [
        (plain, {}),
        (with_closure, {}),
        (scaled, {}),
        (scaled, {"fused": True}),
        (scaled_and_clipped, {}),
        (accumulating, {"foreach": False}),
        (failing_backward, {}),
    ],
)
def test_training_goes_on_after_bad_batches_as_on_the_cpu(step, options):
    ours, theirs = (train(device, step, options=options) for device in ("tpu", "cpu"))
    assert {0, 2, 4} <= set(theirs[0]) != set(range(len(BATCHES)))
    torch.testing.assert_close(ours, theirs, check_device=False, rtol=1e-4, atol=1e-4)


def test_a_compiled_model_and_a_compiled_optimizer_skip_a_bad_batch():
    def train_embedding(device, wrap):
        torch.manual_seed(0)
        model = nn.Embedding(5, 4).to(device)
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        loss_of, step, skipped = wrap(lambda x: model(x).square().sum()), wrap(optimizer.step), []
        for token in (9, 1, 9, 2):
            optimizer.zero_grad()
            try:
                loss_of(torch.tensor([token]).to(device)).backward()
                step()
            except IndexError:
                skipped.append(token)
        return skipped, model.weight, optimizer.state_dict()["state"]

    ours, theirs = train_embedding("tpu", torch.compile), train_embedding("cpu", lambda f: f)
    torch.testing.assert_close(ours, theirs, check_device=False)


@pytest.mark.parametrize("device_of_bias", ["tpu:0", "tpu:1"])
def test_a_step_that_raises_halfway_has_not_happened(device_of_bias):
    class Faulty(torch.optim.Adam):
        def step(self):
            super().step()
            weight[0].item()
            if is_failing:
                raise KeyboardInterrupt

    weight, bias = (nn.Parameter(torch.ones(2).to(device)) for device in ("tpu", device_of_bias))
    weight.grad, bias.grad = torch.ones_like(weight), torch.ones_like(bias)
    optimizer = Faulty([weight, bias], lr=0.25)
    for steps in range(2):
        before, is_failing = copy.deepcopy(optimizer.state_dict()["state"]), True
        with pytest.raises(KeyboardInterrupt):
            optimizer.step()
        torch.testing.assert_close(optimizer.state_dict()["state"], before)
        assert weight.tolist() + bias.tolist() == pytest.approx([1 - steps / 4] * 4)
        is_failing = False
        optimizer.step()


def test_lbfgs_is_undone_if_a_later_call_of_its_closure_fails():
    def minimise(device, failing_calls):
        x, calls = nn.Parameter(torch.tensor([3.0, -2.0]).to(device)), iter(range(100))
        optimizer = torch.optim.LBFGS([x], lr=0.3, max_iter=3)

        def closure():
            optimizer.zero_grad()
            loss = (x**4).sum() + x[torch.tensor([9 * (next(calls) in failing_calls)]).to(device)]
            loss.backward()
            return loss

        optimizer.step(closure)
        for _ in failing_calls:
            with pytest.raises(IndexError):
                optimizer.step(closure)
        optimizer.step(closure)
        return x.detach().cpu()

    torch.testing.assert_close(minimise("tpu", [5]), minimise("cpu", []))


def test_a_replay_with_a_bad_row_keeps_a_cache_that_it_writes_and_reads():
    cache, table = torch.ones(4, 2, device="tpu"), torch.arange(6.0).to("tpu").view(3, 2)
    token, graph = torch.tensor([2]).to("tpu"), torch.tpu.TPUGraph()
    with torch.tpu.graph(graph):
        cache.index_copy_(0, token // 2, table[token])
        total = cache.sum()
    token.fill_(3)
    graph.replay()
    with pytest.raises(IndexError):
        total.item()
    token.fill_(2)
    graph.replay()
    assert (total.item(), cache.tolist()) == (15, [[1, 1], [4, 5], [1, 1], [1, 1]])


def test_a_step_is_whole_whichever_launch_is_refused_and_wherever_memory_ends(tmp_path):
    result = run_script(
        """
        import contextlib, sys, torch
        from conformance.loops import __main__ as fuzzer, loop, plugin

        def attempt(spoil):
            weights = [torch.ones(8, device="tpu", requires_grad=True) for _ in range(24)]
            optimizer = torch.optim.AdamW(weights, lr=0.1, weight_decay=0.5)
            for weight in weights:
                weight.grad = torch.ones_like(weight)
            optimizer.step()
            torch.tpu.synchronize()
            ballast = spoil()
            with contextlib.suppress(RuntimeError):
                optimizer.step()
                torch.tpu.synchronize()
            del ballast
            torch.tpu.set_per_process_memory_fraction(1.0)
            plugin.refuse("launches", 0, 0)
            [weight] = {round(weight[0].item(), 4) for weight in weights}
            [count] = {state["step"].item() for state in optimizer.state.values()}
            print(weight, count)

        attempt(lambda: plugin.refuse("launches", 0, 1))
        attempt(lambda: plugin.refuse("launches", 0, 1 << 20))
        attempt(lambda: plugin.refuse("launches", 1, 1 << 20))
        attempt(lambda: loop.fill_memory(100))
        attempt(lambda: torch.tpu.set_per_process_memory_fraction(0.0))
        for seed in (1, 2, 214):
            print(fuzzer.try_seed(seed, loop.BAD_DATA + loop.DEVICE_FAULTS)[2])
        """,
        TORCH_TPU_BACKEND=plugin.build_refusing(tmp_path),
    )
    done, undone = "0.7075 2.0", "0.85 1.0"
    expected = [done, undone, done, done, undone, *["None"] * 3]
    assert result.stdout.splitlines() == expected, result.stderr


def test_a_failure_leaves_alone_a_tuple_that_another_thread_is_building():
    result = run_script(
        """
        import sys, threading, torch

        def build():
            while failures < 10:
                tuple(i for i in range(1000))

        sys.setswitchinterval(1e-5)
        failures, table = 0, torch.ones(2, device="tpu", requires_grad=True)
        threading.Thread(target=build).start()
        while failures < 10:
            try:
                table.grad = None
                table[(table.detach() * 9).long()].sum().backward()
                torch.tpu.synchronize()
            except IndexError:
                failures += 1
        """
    )
    assert result.returncode == 0
    assert "SystemError" not in result.stderr
