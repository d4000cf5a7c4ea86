"""Running out of memory raises OutOfMemoryError, and loses nothing."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from parity import run_script

TRAINING = """
import torch

def scale_of(x):
    return (x @ x.T).sort().values.mean()

def train(device, scale_of, rows):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    model.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, weight_decay=0.5)
    data, total, taken = torch.randn(4096, 2), torch.zeros((), device=device), []
    for size in rows:
        while True:
            try:
                optimizer.zero_grad(set_to_none=False)
                x = data[:size].to(device)
                loss = model(x).square().mean() * scale_of(x)
                loss.backward()
                optimizer.step()
                break
            except torch.OutOfMemoryError:
                size //= 2
        total += loss.detach()
        taken.append(size)
    return taken, [tensor.detach().cpu() for tensor in (total, *model.parameters())]

taken, results = train("tpu", WRAP(scale_of), [16, 4096, 16, 2048])
torch.testing.assert_close(results, train("cpu", scale_of, taken)[1], rtol=1e-4, atol=1e-4)
print(taken)
"""


@pytest.mark.parametrize("wrap", ["", "torch.compile"], ids=["tensors", "temporaries"])
def test_a_loop_halves_an_oversized_batch_and_ends_with_the_weights_of_the_cpu(wrap):
    result = run_script(TRAINING.replace("WRAP", wrap), TORCH_TPU_MEMORY_LIMIT="6MiB")
    assert result.stdout == "[16, 512, 16, 512]\n", result.stderr


@pytest.fixture(scope="module")
def too_large():
    compiled = torch.compile(lambda x: (x @ x.T).sort().values.sum())
    return lambda: compiled(torch.ones(1 << 23, 1, device="tpu"))


@pytest.mark.parametrize("padding", [torch.tpu.Padding.OFF, torch.tpu.Padding.FORCE])
def test_what_a_failed_program_was_to_update_keeps_its_last_value(too_large, padding):
    weight, follower, beside = (torch.ones(3).to("tpu") for _ in range(3))
    weight += 1
    beside *= 3
    result = too_large()
    weight[:1] += result
    beside.zero_()
    with torch.tpu.padding(padding):
        follower += weight
    with pytest.raises(torch.OutOfMemoryError, match="temporaries of torchtpu::graph"):
        torch.tpu.synchronize()
    assert [x.tolist() for x in (weight, follower, beside)] == [[2] * 3, [1] * 3, [3] * 3]
    assert follower.add_(weight).tolist() == [3] * 3
    with pytest.raises(torch.OutOfMemoryError):
        result.item()


@pytest.mark.usefixtures("unpadded")
def test_a_lack_of_memory_goes_to_the_thread_whose_work_did_not_fit(too_large):
    weight, logged = torch.ones(2).to("tpu"), torch.ones(1).to("tpu")
    weight += too_large()
    torch.tpu.memory_allocated()
    with ThreadPoolExecutor(1) as logger:
        assert logger.submit(logged.item).result() == 1
    with pytest.raises(torch.OutOfMemoryError):
        weight.tolist()


def test_an_earlier_failure_is_raised_in_place_of_a_lack_of_memory():
    table = torch.ones(2).to("tpu")
    table += table[(table * 5).long()]
    with pytest.raises(IndexError):
        torch.empty(1 << 50, device="tpu")
    assert table.add_(1).tolist() == [2, 2]


@pytest.mark.usefixtures("unpadded")
def test_a_program_that_does_not_compile_loses_nothing_and_is_tried_again():
    weight = torch.ones(2).to("tpu")
    with torch.tpu.compiler.custom_compiler_options({"xla_no_such_option": "1"}):
        for _ in range(2):
            torch.tpu.reset_stats()
            weight += 1
            with pytest.raises(RuntimeError, match="could not compile"):
                weight.cpu()
            assert torch.tpu.stats()["compiles"] == 1
    assert weight.add_(1).tolist() == [2, 2]


@pytest.mark.usefixtures("unpadded")
def test_the_peak_counts_temporaries():
    x = torch.ones(1024, 1).to("tpu")
    for _ in range(2):
        torch.tpu.reset_peak_memory_stats()
        before = torch.tpu.memory_allocated()
        assert (x @ x.T).sort().values.sum().item() == 1 << 20
        assert torch.tpu.max_memory_allocated() - before >= 4 << 20
    torch.tpu.reset_peak_memory_stats()
    assert torch.tpu.max_memory_allocated() == before


def test_a_replay_that_does_not_fit_keeps_what_it_was_to_update(too_large):
    weight, graph = torch.ones(3).to("tpu"), torch.tpu.TPUGraph()
    with pytest.raises(torch.OutOfMemoryError):
        too_large().item()
    with torch.tpu.graph(graph):
        weight.mul_(2).add_(too_large())

    def replay_twice():
        graph.replay()
        graph.replay()
        torch.tpu.synchronize()

    with pytest.raises(torch.OutOfMemoryError):
        replay_twice()
    assert weight.tolist() == [1, 1, 1]
