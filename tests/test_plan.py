"""`torchtpu plan`. Each test has a form for the stand-in plugin, and one for libtpu."""

import json
from pathlib import Path

import pytest
from parity import run_python

from torchtpu.__main__ import main

MLP = """
import sys, torch
from torch import nn
width, layers = map(int, sys.argv[1:3])
model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
for layer in model:
    nn.init.trunc_normal_(layer.weight, std=0.02)
optimizer = torch.optim.AdamW(model.to("tpu").parameters())
while True:
    optimizer.zero_grad()
    loss = model(torch.randn(8, width).to("tpu")).square().mean()
    loss.backward()
    loss.item()
    optimizer.step()
"""
LLAMA = """
import sys, torch, torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM
dist.init_process_group("tpu_dist")
model = LlamaForCausalLM(LlamaConfig(
    vocab_size=128256, hidden_size=4096, intermediate_size=14336, num_hidden_layers=32,
    num_attention_heads=32, num_key_value_heads=8, use_cache=False,
))
model.gradient_checkpointing_enable()
for module in [*model.model.layers, model]:
    fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
optimizer = torch.optim.AdamW(model.parameters())
while True:
    tokens = torch.randint(128256, (1, 2048)).to("tpu")
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.fixture(params=["stand-in", pytest.param("libtpu", marks=pytest.mark.libtpu)])
def plan(request, tmp_path, stand_in_plugin):
    def run(source, options, *arguments, name="train.py"):
        (tmp_path / name).write_text(source)
        command = ["-m", "torchtpu", "plan", "--json=plan.json", *options.split(), name, *arguments]
        library = {"TPU_LIBRARY_PATH": stand_in_plugin} if request.param == "stand-in" else {}
        result = run_python(*command, cwd=tmp_path, **library)
        assert (tmp_path / "plan.json").exists(), result.stderr
        return result, json.loads((tmp_path / "plan.json").read_text())

    return run


def test_dry_and_real_plans_agree_and_split_the_memory(plan):
    (result, real), (_, dry) = (
        plan(MLP, f"--tpu v6e-1 --steps 4 {mode}", "1024", "4", "--steps") for mode in ("", "--dry")
    )
    assert result.returncode == 0
    assert (real["tpu"], real["fits"], real["steps"], real["recompiles"]) == ("v6e-1", True, 4, [])
    assert dry["peak_hbm_bytes"] == pytest.approx(real["peak_hbm_bytes"], rel=0.02)
    weights, split = 4 * 4 * 1025 * 1024, real["peak_split"]
    assert (split["parameters"], split["gradients"]) == (weights, weights)
    assert split["optimizer_state"] == 2 * weights
    assert sum(split.values()) == real["peak_hbm_bytes"]
    assert "4x train.py:13: a number is copied to the host" in result.stdout
    assert "parameters: float32; matmuls: float32" in result.stdout


@pytest.mark.slow
def test_two_billion_parameters_do_not_fit_one_v5e(plan):
    result, report = plan(MLP, "--tpu V5LITEPOD-1 --dry --steps 2", "8192", "30")
    assert (result.returncode, report["fits"]) == (1, False)
    assert report["peak_hbm_bytes"] > 32e9 > report["hbm_bytes"]
    assert "GiB more on each device" in result.stdout
    assert "v5p-8" in report["would_fit"]
    assert "reads gave zeros" in result.stdout


@pytest.mark.slow
def test_llama_8b_is_planned_as_one_of_32_ranks_in_little_memory(plan):
    measured = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))"
    result, report = plan(measured + LLAMA, "--tpu v6e-32 --dry --steps 2")
    assert (report["compiles"], report["ranks"]) == (True, 32)
    assert report["peak_split"]["parameters"] == pytest.approx(4 * 8.03e9 / 32, rel=0.01)
    assert int(result.stdout.split("VmHWM:")[1].split()[0]) * 1024 < 4e9


def test_a_failing_rank_shows_its_traceback_and_then_the_plan_so_far(plan, tmp_path):
    script = """if True:
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        x = torch.rand(1000, device="tpu")
        dist.all_reduce(x)
        print(x[x > 0.5].shape, dist.get_world_size())
        1 / 0
    """
    result, report = plan(script, "--tpu v6e:2x2 --dry --html plan.html", name="<b>&.py")
    assert result.stdout.startswith("torch.Size([1000]) 4\n")
    assert "ZeroDivisionError" in result.stderr
    assert "runpy" not in result.stderr
    assert (result.returncode, report["raised"], report["compiles"]) == (1, True, True)
    page = (tmp_path / "plan.html").read_text()
    assert "&lt;b&gt;&amp;.py:6" in page
    assert "<b>&.py" not in page


def test_a_dry_plan_leaves_checkpoints_as_they_were(plan, tmp_path):
    script = """if True:
        import torch, torch.distributed.checkpoint as checkpoint
        from safetensors.torch import save_file
        state = {"x": torch.rand(3, device="tpu")}
        torch.save(state, "saved/.metadata")
        save_file(state, "saved/.metadata")
        checkpoint.save(state, checkpoint_id="saved")
        checkpoint.async_save(state, checkpoint_id="saved").result()
    """
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved/.metadata").write_text("weights")
    result, report = plan(script, "--tpu v6e-1 --dry")
    assert (report["raised"], result.stderr.count("is skipped")) == (False, 4), result.stderr
    assert [file.read_text() for file in (tmp_path / "saved").iterdir()] == ["weights"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tpu", "v6-8", __file__], "nearest names are v4-8, v6e-8"),
        (["--tpu", "v6e-8", "nowhere.py"], "no script 'nowhere.py'"),
        (["--tpu", "v6e-8", "--steps", "0", __file__], "from 1 up"),
        (["--tpu", "v6e-8", "--json", "no/such/plan.json", __file__], "folder that exists"),
        (["--tpu", "v6e-8", __file__], "the extra [tpu]"),
    ],
)
def test_a_wrong_call_exits_with_two(arguments, message, capsys, monkeypatch):
    monkeypatch.setenv("TORCH_TPU_BACKEND", "cpu")
    monkeypatch.setattr("torchtpu._host._PLUGINS", {})
    with pytest.raises(SystemExit, match="2"):
        main(["plan", *arguments])
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.libtpu
def test_a_plan_of_gpt2_agrees_with_the_benchmarks_estimate(tmp_path):
    from benchmarks.estimates import ours as estimate_step
    from benchmarks.workloads import GPT2

    root = str(Path(__file__).parent.parent)
    script = tmp_path / "gpt2.py"
    script.write_text(
        "from benchmarks.workloads import GPT2\nstep = GPT2.start('tpu')\nwhile True: step()"
    )
    options = [
        "--tpu=v6e-1",
        "--dry",
        f"--steps={GPT2.warm_up_rounds + 1}",
        f"--json={tmp_path}/plan.json",
    ]
    run_python("-m", "torchtpu", "plan", *options, script, PYTHONPATH=root)
    plan, estimate = json.loads((tmp_path / "plan.json").read_text()), estimate_step(GPT2)
    assert plan["cycles_per_step"] == pytest.approx(estimate.launched_cycles, rel=0.001)
    # A plan also holds the code of the first step's programs.
    assert plan["peak_hbm_bytes"] == pytest.approx(estimate.peak_hbm_bytes, rel=0.02)
