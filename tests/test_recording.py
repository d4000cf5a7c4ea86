"""What is launched and compiled, and when. The counters are exact, unlike timings."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from parity import assert_matches_cpu
from torch import nn


def compiles_after(warm_up, step, steps=8):
    for index in range(steps):
        if index == warm_up:
            torch.tpu.reset_stats()
        step(index)
    assert torch.tpu.stats()["launches"] > 0
    return torch.tpu.stats()["compiles"]


@pytest.mark.usefixtures("unpadded")
def test_ops_are_fused_into_one_launch():
    x = torch.ones(3).to("tpu")
    y = ((x + 1) * 3).relu().sum()
    assert torch.tpu.stats()["launches"] == 0
    assert y.item() == 18
    counts = torch.tpu.stats()
    assert counts.pop("compile_seconds") > 0
    assert counts == {
        "ops": 4,
        "launches": 1,
        "compiles": 1,
        "cache_hits": 0,
        "recomputed_bytes": 0,
        "host_reads": 1,
        "uploads": 2,
        "downloads": 1,
        "predicted_ops": 0,
        "rank_comparisons": 0,
        "fallbacks": {},
    }


@pytest.mark.usefixtures("unpadded")
def test_unused_results_are_never_computed():
    torch.ones(3, device="tpu").exp()
    torch.tpu.synchronize()
    assert torch.tpu.stats()["launches"] == 0


@pytest.mark.usefixtures("first_sizes")
def test_changing_numbers_and_offsets_compile_once():
    rows = torch.arange(40.0).view(8, 5)
    on_device, written = rows.to("tpu"), torch.zeros(8, 5).to("tpu")

    def step(i):
        value = on_device[i] * float(i) + torch.arange(i, i + 5, device="tpu")
        written[7 - i] = value.clamp(max=30.0 * i)
        expected = (rows[i] * i + torch.arange(i, i + 5)).clamp(max=30 * i)
        assert written[7 - i].tolist() == expected.tolist()

    assert compiles_after(1, step) == 0


@pytest.mark.usefixtures("unpadded")
def test_seeds_are_run_time_arguments():
    draws = []

    def step(seed):
        torch.manual_seed(seed)
        draws.append(torch.rand((), device="tpu").item())

    assert compiles_after(1, step) == 0
    assert len(set(draws)) == len(draws)


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("optimizer_type", [torch.optim.SGD, torch.optim.AdamW])
def test_each_step_uses_its_own_learning_rate(optimizer_type, foreach):
    def train(weight):
        weight = nn.Parameter(weight)
        optimizer = optimizer_type([weight], weight_decay=0.5, foreach=foreach)
        history = []
        for optimizer.param_groups[0]["lr"] in (0.5, 0.0, 1.0, 0.9, 0.5, 1e-3):
            weight.grad = weight.detach().cos()
            optimizer.step()
            history.append(weight.detach().clone())
        return history

    assert_matches_cpu(train, torch.randn(5))


@pytest.mark.usefixtures("first_sizes")
def test_a_loop_with_no_optimizer_and_no_reads_settles():
    weight = torch.randn(4, 4).to("tpu").requires_grad_()

    def step(i):
        (weight @ weight).tanh().sum().backward()
        with torch.no_grad():
            weight.sub_(weight.grad * 0.01 / (i + 1))
        weight.grad = None

    assert compiles_after(3, step, steps=50) == 0


@pytest.mark.usefixtures("unpadded")
def test_a_long_chain_is_launched_as_it_goes():
    x = torch.zeros(2).to("tpu")
    for _ in range(5000):
        x = x + 1
    assert torch.tpu.stats()["launches"] > 20
    assert x.tolist() == [5000, 5000]
    assert torch.tpu.stats()["compiles"] <= 3


@pytest.mark.usefixtures("first_sizes")
def test_equal_layers_share_programs():
    def compiles(layers, width):
        x, weight = torch.randn(2, width).to("tpu"), torch.randn(width, width).to("tpu")
        torch.tpu.reset_stats()
        for _ in range(layers):
            x = F.layer_norm(x + F.gelu(x @ weight), [width])
        x.cpu()
        return torch.tpu.stats()["compiles"]

    assert compiles(400, width=5) <= compiles(100, width=6) <= 3


def test_wiring_is_part_of_a_programs_key():
    def wirings(a, b):
        return [((x - y) / z).cpu() for x, y, z in [(a, b, a), (a, b, b), (a, a, b), (b, a, a)]]

    assert_matches_cpu(wirings, torch.randn(3), torch.randn(3))


@pytest.mark.usefixtures("unpadded")
def test_an_update_is_in_place_and_spares_earlier_readers():
    x = torch.ones(7).to("tpu")
    with torch.tpu.capture_programs() as programs:
        before = x.clone()
        x.mul_(3)
    assert "aliasing_output" in programs[0].stablehlo
    assert (before.tolist(), x.tolist()) == ([1] * 7, [3] * 7)


def test_large_products_are_right_at_every_launch():
    for _ in range(100):
        assert_matches_cpu(
            torch.mm, torch.randn(256, 1024), torch.randn(1024, 256), rtol=0, atol=1e-3
        )


def test_an_upload_does_not_follow_its_source():
    source, uploads = torch.empty(1 << 14), []
    for value in range(4):
        uploads.append(source.fill_(value).to("tpu", non_blocking=True))
    source.fill_(-1)
    assert torch.stack(uploads).mean(1).tolist() == [0, 1, 2, 3]


def test_threads_share_pending_work():
    def in_threads(shared, starts):
        shared = shared.sin()

        def descend(x):
            x = x.clone().requires_grad_()
            for _ in range(5):
                (shared @ x).square().sum().backward()
                x.grad.sum().item()
            return x.grad

        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(descend, starts))

    assert_matches_cpu(in_threads, torch.randn(3, 3), torch.randn(6, 3), rtol=1e-4, atol=1e-4)
