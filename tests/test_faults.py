"""Faults lose nothing. Most tests here are processes."""

import copy
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from parity import run_script
from torch import nn


def test_out_of_memory_spares_the_state_and_a_smaller_batch_runs():
    result = run_script(
        """
        import torch

        def train(device):
            torch.manual_seed(0)
            model = torch.nn.Sequential(torch.nn.Linear(8, 4096), torch.nn.Tanh()).to(device)
            optimizer = torch.optim.Adam(model.parameters())
            for rows in (4, 600, 4, 4) if device == "tpu" else (4, 4, 4):
                optimizer.zero_grad()
                try:
                    model(torch.ones(rows, 8).to(device)).square().mean().backward()
                    optimizer.step()
                except torch.OutOfMemoryError as error:
                    print(error)
            return model.state_dict(), optimizer.state_dict()["state"]

        torch.testing.assert_close(train("tpu"), train("cpu"), check_device=False)
        try:
            torch.empty(1 << 30, device="tpu")
        except torch.OutOfMemoryError:
            print(torch.tpu.mem_get_info()[1])
        """,
        TORCH_TPU_MEMORY_LIMIT="16 MiB",
    )
    message, *_, total = result.stdout.splitlines()
    assert re.search(r"allocate [\d.]+ MiB.*, while tensors hold .* device's 16 MiB", message)
    assert "TORCH_TPU_MEMORY_LIMIT" in message
    assert int(total) == 16 << 20


# Its one program takes XLA many seconds.
LONG_COMPILE = """
import os, signal, threading, torch
x = torch.ones(3, 3).tpu()
def long_compile():
    for n in range(40):
        yield torch.special.bessel_j0(torch.linalg.svdvals(x[:2].repeat(n + 1, 2)))
"""


def test_signals_reach_the_script_during_a_compile_and_exit_does_not_wait_for_it():
    result = run_script(
        LONG_COMPILE
        + """
def preempted(*_):
    print("saving", flush=True)
    raise SystemExit(3)
signal.signal(signal.SIGTERM, preempted)
# A shell's background job inherits an ignored SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)
kept = list(long_compile())
threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
try:
    torch.tpu.synchronize()
except KeyboardInterrupt:
    print(torch.tpu.current_stream().query())
threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGTERM]).start()
torch.tpu.stats()
"""
    )
    assert (result.stdout, result.returncode) == ("False\nsaving\n", 3), result.stderr
    assert len(result.stderr.splitlines()) == 1


def test_exit_handlers_can_use_the_device_and_a_failure_that_nobody_read_fails_the_process():
    result = run_script(
        """
        import atexit
        atexit.register(lambda: (print(x.add_(1).tolist()), x[torch.tensor([5])]))
        import torch
        x = torch.ones(2, device="tpu") * 2
        """
    )
    assert "out of bounds" in result.stderr
    assert (result.stdout, result.returncode) == ("[3.0, 3.0]\n", 1)


def test_eight_threads_train_at_once():
    def train(model, device):
        model, optimizer = model.to(device), torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(10):
            optimizer.zero_grad()
            model(torch.ones(2, 4, device=device)).tanh().sum().backward()
            optimizer.step()
        return model.weight.detach().cpu()

    models = [nn.Linear(4, 4) for _ in range(8)]
    expected = [train(copy.deepcopy(model), "cpu") for model in models]
    with ThreadPoolExecutor(8) as threads:
        torch.testing.assert_close(list(threads.map(train, models, ["tpu"] * 8)), expected)


def test_a_checkpoint_resumes_the_same_run_and_opens_without_the_package(tmp_path):
    def start():
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1)).tpu()
        return model, torch.optim.AdamW(model.parameters(), 0.1)

    def step():
        optimizer.zero_grad()
        (loss := model(torch.randn(4, 4, device="tpu")).square().mean()).backward()
        optimizer.step()
        return loss.item()

    model, optimizer = start()
    step()
    path = tmp_path / "run.pt"
    torch.save([model.state_dict(), optimizer.state_dict(), torch.tpu.get_rng_state()], path)
    bias, expected = model[2].bias.item(), [step() for _ in range(3)]

    model, optimizer = start()
    weights, state, generator = torch.load(path)
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    torch.tpu.set_rng_state(generator)
    assert [step() for _ in range(3)] == pytest.approx(expected, rel=1e-5)

    result = run_script(
        f"""
        import sys, torch
        sys.modules["torchtpu"] = None
        weights = torch.load({str(path)!r}, map_location="cpu")[0]
        print(hasattr(torch, "tpu"), weights["2.bias"].item())
        """,
        TORCH_DEVICE_BACKEND_AUTOLOAD="0",
    )
    assert result.stdout == f"False {bias}\n", result.stderr


@pytest.mark.slow
def test_memory_threads_and_files_are_flat_over_20000_steps_of_changing_shapes(tmp_path):
    result = run_script(
        """
        import os, random, resource, torch
        random.seed(0)
        model = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).tpu()
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(1, 20001):
            optimizer.zero_grad()
            batch = torch.randn(random.randint(2, 8), random.randint(20, 60), 16)
            model(batch.tpu()).mean().backward()
            optimizer.step()
            if step in (5000, 20000):
                torch.tpu.synchronize()
                resident = int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
                print(resident, *(len(os.listdir(f"/proc/self/{part}")) for part in ("task", "fd")))
        """,
        TORCH_TPU_CACHE_DIR=str(tmp_path),
    )
    early, late = ([*map(int, line.split())] for line in result.stdout.splitlines())
    # Losing one batch a step would add 190 MB. Go starts a thread when all of its own are blocked.
    assert late[0] - early[0] < 0.03 * early[0], (early, late)
    assert late[1] <= early[1] + 2
    assert late[2] == early[2]
