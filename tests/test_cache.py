import contextlib
import fcntl
import json
import os
import random
import subprocess
import sys
import time

import pytest
from parity import run_script

from torchtpu.__main__ import main

TRAINING = """
import hashlib, json, sys, torch
from torch._dynamo.utils import counters
sys.path.insert(0, "examples")
from gpt import GPT, Config, train_step

torch.manual_seed(0)
model = GPT(Config(layers=1, width=16, heads=2, length=8, vocabulary=32, dropout=0.1)).to("tpu")
optimizer, wrapped = torch.optim.AdamW(model.parameters()), {wrap}(model)
for _ in range(2):
    train_step(wrapped, optimizer, torch.randint(32, (2, 9)).to("tpu"))
bits = b"".join(parameter.detach().cpu().numpy().tobytes() for parameter in model.parameters())
graphs = counters["aot_autograd"]["autograd_cache_hit"]
print(json.dumps({{**torch.tpu.stats(), "graphs": graphs, "bits": hashlib.md5(bits).hexdigest()}}))
"""
PROGRAMS = """
import json, torch
x, total = torch.arange(5.0).to("tpu"), 0
for count in range(1, {count} + 1):
    x = x.sin()
    total += sum(x.cos() for _ in range(count)).sum().item()
print(json.dumps({{**torch.tpu.stats(), "bits": total}}))
"""


def run(script, folder, **environment):
    result = run_script(script, TORCH_TPU_CACHE_DIR=str(folder), **environment)
    assert result.returncode == 0, result.stderr
    return {**json.loads(result.stdout), "warnings": result.stderr.count("cache is not kept")}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_TPU_CACHE_DIR", str(tmp_path / "my cache"))
    return tmp_path / "my cache"


@pytest.mark.parametrize(
    "wrap", ["", pytest.param("torch.compile", marks=pytest.mark.slow)], ids=["eager", "compiled"]
)
def test_a_second_run_compiles_nothing_and_damage_changes_no_bit(wrap, folder):
    script = TRAINING.format(wrap=wrap)
    cold, warm = run(script, folder), run(script, folder)
    assert (warm["compiles"], warm["cache_hits"]) == (0, cold["compiles"])
    assert (cold["graphs"], warm["graphs"]) == (0, bool(wrap))

    draw = random.Random(0)
    for file in folder.iterdir():
        data = bytearray(file.read_bytes())
        data[draw.randrange(len(data))] ^= 0xFF
        file.write_bytes(data)
    assert main(["cache", "verify"]) == 1
    damaged = run(script, folder)
    assert (damaged["cache_hits"], damaged["graphs"], damaged["warnings"]) == (0, 0, 0)
    assert cold["bits"] == warm["bits"] == damaged["bits"]
    assert main(["cache", "verify"]) == 0


def test_programs_that_sort_are_kept_like_any_other(folder):
    script = """
        import json, torch
        x = torch.arange(53.0).view(1, 53).cos().to("tpu")
        orders = [torch.argsort, torch.median, torch.unique, lambda x: x.bfloat16().topk(5).values]
        bits = [order(x).tolist() for order in orders]
        print(json.dumps({**torch.tpu.stats(), "bits": bits}))
    """
    cold, warm = run(script, folder), run(script, folder)
    assert (cold["warnings"], warm["compiles"], warm["bits"]) == (0, 0, cold["bits"])


def test_flags_are_part_of_the_key_unless_they_only_dump(folder, tmp_path):
    script = PROGRAMS.format(count=1)
    assert run(script, folder, XLA_FLAGS=f"--xla_dump_to={tmp_path}/dump")["compiles"] == 1
    assert any((tmp_path / "dump").iterdir())
    assert run(script, folder)["compiles"] == 0
    assert run(script, folder, XLA_FLAGS="--xla_backend_optimization_level=0")["compiles"] == 1


def test_four_processes_share_the_work_and_one_may_be_killed(folder):
    command = [sys.executable, "-c", PROGRAMS.format(count=40)]
    killed, *others = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(4)]
    while killed.poll() is None and len(list(folder.glob("*.torchtpu"))) < 3:
        time.sleep(0.01)
    killed.kill()
    killed.communicate()
    results = [json.loads(process.communicate()[0]) for process in others]
    assert killed.returncode < 0
    assert len({result["bits"] for result in results}) == 1
    assert sum(result["compiles"] for result in results) <= len(list(folder.glob("*.torchtpu")))
    assert main(["cache", "verify"]) == 0


@pytest.mark.slow
def test_a_wait_for_another_processs_compile_says_so(folder):
    command = [sys.executable, "-c", PROGRAMS.format(count=1)]
    subprocess.run(command, check=True)
    with contextlib.ExitStack() as locks:
        for entry in folder.glob("*.torchtpu"):
            lock = locks.enter_context(entry.rename(f"{entry}-lock").open())
            fcntl.flock(lock, fcntl.LOCK_EX)
        waiter = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        assert any("waiting for another process" in line for line in waiter.stderr)
    waiter.communicate()
    assert waiter.returncode == 0


@pytest.mark.parametrize("fault", ["full", "no folder", "open to others"])
def test_a_folder_that_cannot_be_used_costs_one_warning(fault, folder):
    script = PROGRAMS.format(count=3)
    expected = run(script, folder)
    if fault == "full":
        main(["cache", "clear"])
        script = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20, 20))" + script
    elif fault == "no folder":
        folder = next(folder.iterdir()) / "below a file"
    else:
        folder.chmod(0o777)
        assert run(script, folder, TORCH_TPU_CACHE_SHARED="yes")["cache_hits"] == 3
    actual = run(script, folder)
    assert (actual["bits"], actual["warnings"], actual["cache_hits"]) == (expected["bits"], 1, 0)
    assert fault != "full" or not any(folder.iterdir())


def test_the_command_shows_prunes_and_clears_the_default_folder(tmp_path, monkeypatch, capsys):
    run(PROGRAMS.format(count=3), "", XDG_CACHE_HOME=str(tmp_path))
    folder = tmp_path / "torchtpu" / "programs"
    (folder / "notes.txt").write_text("mine")
    monkeypatch.delenv("TORCH_TPU_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def printed(*action):
        assert main(["cache", *action]) == 0
        return capsys.readouterr().out

    assert f"Place:   {folder}\n" in printed()
    # The CPU plugin has no build id, so its checksum is an entry beside the three programs.
    assert "Entries: 4\n" in printed("show")
    size = sum(file.stat().st_size for file in folder.glob("*.torchtpu"))
    monkeypatch.setenv("TORCH_TPU_CACHE_LIMIT", str(size - 1))
    assert "Entries: 3\nRemoved: 1\n" in printed("prune")
    assert "Entries: 0\nRemoved: 3\n" in printed("clear")
    assert [file.name for file in folder.iterdir()] == ["notes.txt"]


def test_a_limit_that_is_not_understood_is_one_line(folder):
    environment = {**os.environ, "TORCH_TPU_CACHE_LIMIT": "big"}
    command = [sys.executable, "-m", "torchtpu", "cache"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "512MiB" in result.stderr
