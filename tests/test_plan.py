"""`torchtpu plan`. By default it uses the cost model, even if libtpu is installed."""

import functools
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
dtype = torch.bfloat16 if "bfloat16" in sys.argv else torch.float32
if "sharding" in sys.argv:
    from torch.distributed.fsdp import fully_shard
    torch.distributed.init_process_group("tpu_dist")
    for module in [*model, model]:
        fully_shard(module)
optimizer = torch.optim.AdamW(model.to("tpu", dtype).parameters())
while True:
    optimizer.zero_grad()
    loss = model(torch.randn(8, width).to("tpu", dtype)).square().mean()
    loss.backward()
    loss.item()
    optimizer.step()
"""
GPT = """
import sys, torch, torch.nn.functional as F
from torch.utils.checkpoint import checkpoint_sequential
from examples.gpt import GPT, Config
model = GPT(Config(layers=24, width=1024, heads=8, length=1024)).to("tpu")
if "checkpointing" in sys.argv:
    blocks = list(model.blocks)
    model.blocks.forward = lambda x: checkpoint_sequential(blocks, 24, x, use_reentrant=False)
optimizer = torch.optim.AdamW(model.parameters())
tokens = torch.zeros(int(sys.argv[1]), 1024, dtype=torch.long).to("tpu")
while True:
    F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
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


ROOT = Path(__file__).parent.parent
# The stand-in plugin takes the way of libtpu, with the figures of the CPU's compiler.
COMPILERS = ["stand-in", pytest.param("libtpu", marks=pytest.mark.libtpu)]


@pytest.fixture
def plan(request, tmp_path):
    estimator, environment = getattr(request, "param", "model"), {"PYTHONPATH": str(ROOT)}
    if estimator == "stand-in":
        environment["TPU_LIBRARY_PATH"] = request.getfixturevalue("stand_in_plugin")

    def run(source, options, *arguments, name="train.py", **variables):
        (tmp_path / name).write_text(source)
        (tmp_path / "plan.json").unlink(missing_ok=True)
        options = [*options.split(), *["--estimator=model"] * (estimator == "model")]
        command = ["-m", "torchtpu", "plan", "--json=plan.json", *options, name, *arguments]
        result = run_python(*command, cwd=tmp_path, **environment, **variables)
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
    assert dry["cycles_per_step"] == pytest.approx(real["cycles_per_step"], rel=0.02)
    weights, split = 4 * 4 * 1025 * 1024, real["peak_split"]
    assert (split["parameters"], split["gradients"]) == (weights, weights)
    assert split["optimizer_state"] == 2 * weights
    assert sum(split.values()) == real["peak_hbm_bytes"]
    low, high = real["peak_hbm_range"]
    assert low < real["peak_hbm_bytes"] < high
    low, high = real["seconds_per_step_range"]
    assert low < real["estimated_seconds_per_step"] < high
    # All but the first layer have an input with a gradient.
    assert real["flops_per_step"] == 2 * 8 * 1024 * 1024 * (4 + 4 + 3)
    assert real["seconds_by_kind"]["host"] > 0
    for key in ("largest_lines", "slowest_lines"):
        assert real[key][0]["where"] == "train.py:20"
    assert "4x train.py:19: a number is copied to the host" in result.stdout
    assert "parameters: float32; matmuls: float32" in result.stdout


@pytest.mark.parametrize("plan", COMPILERS, indirect=True)
def test_a_compiler_is_used_where_there_is_one_and_gives_no_range_of_memory(plan):
    result, report = plan(MLP, "--tpu v4-8 --steps 2 --dry", "256", "2")
    assert (result.returncode, report["estimator"]) == (0, "libtpu")
    assert report["peak_hbm_range"] == [report["peak_hbm_bytes"]] * 2
    assert "It compiles and fits on v4-8." in result.stdout


@pytest.mark.slow
def test_what_a_lower_precision_would_save_is_what_it_then_saves(plan):
    script = """if True:
        import contextlib, sys, torch
        x, images = torch.ones(4096, 4096, device="tpu"), torch.ones(32, 512, 32, 32, device="tpu")
        setting = eval(sys.argv[1])
        with setting or contextlib.nullcontext():
            results = x @ x, torch.conv2d(images, images.new_ones(512, 512, 3, 3))
            torch.tpu.synchronize()
    """
    result, report = plan(script, "--tpu v6e-1 --dry", "None")
    assert len(report["lower_precisions"]) == 3
    for saving in report["lower_precisions"]:
        assert f"{saving['setting']} would save the device" in result.stdout
        _, after = plan(script, "--tpu v6e-1 --dry", saving["setting"])
        expected = saving["estimated_seconds_per_step"]
        assert after["estimated_seconds_per_step"] == pytest.approx(expected)
    assert after["lower_precisions"] == []


def advised(report, change):
    (advice,) = (each for each in report["advice"] if each["changes"] == [change])
    return advice


@pytest.mark.slow
@pytest.mark.parametrize("change", ["bfloat16", "sharding"])
def test_two_billion_parameters_fit_a_v5e_only_by_the_reports_advice(plan, change):
    result, report = plan(MLP, "--tpu V5LITEPOD-1 --dry --steps 2", "8192", "30")
    assert (result.returncode, report["fits"]) == (1, False)
    assert report["peak_hbm_bytes"] > 32e9 > report["hbm_bytes"]
    assert "GiB more on each device" in result.stdout
    assert "v5p-8" in report["would_fit"]
    assert "reads gave zeros" in result.stdout
    advice = advised(report, change)
    assert advice["fits"]
    assert f"If you {advice['what']}" in result.stdout

    result, after = plan(MLP, f"--tpu {advice['tpu']} --dry --steps 2", "8192", "30", change)
    assert (result.returncode, after["fits"]) == (0, True)
    assert 0.7 < after["peak_hbm_range"][1] / advice["peak_hbm_bytes"] < 1.01


@pytest.mark.slow
@pytest.mark.parametrize("change", ["batch", "checkpointing"])
def test_advice_on_activations_is_near_what_following_it_gives(plan, change):
    plan = functools.partial(plan, GPT, "--tpu v5e-1 --dry --steps 2", TORCH_TPU_RECOMPUTE="0")
    _, report = plan("16")
    advice = advised(report, change)
    _, after = plan(str(16 // advice["batch_divisor"]), change)
    assert (report["fits"], advice["fits"], after["fits"]) == (False, True, True)
    assert after["peak_hbm_range"][1] == pytest.approx(advice["peak_hbm_bytes"], rel=0.15)


def test_a_plan_counts_recomputation_and_names_the_largest_batches(plan):
    def planned(batch, **variables):
        return plan(GPT, "--tpu v5e-1 --dry --steps 2", str(batch), **variables)[1]

    ours, without = planned(16), planned(16, TORCH_TPU_RECOMPUTE="0")
    assert (ours["fits"], without["fits"], without["recomputed_bytes"]) == (True, False, 0)
    assert 1 < ours["estimated_seconds_per_step"] / without["estimated_seconds_per_step"] < 1.35
    largest = ours["largest_batch"]
    assert largest["without_recomputation"] < 1 < largest["with_recomputation"]
    assert planned(int(16 * largest["without_recomputation"]))["recomputed_bytes"] == 0


@pytest.mark.slow
def test_a_distributed_script_is_planned_for_each_size_of_slice(plan):
    script = """if True:
        import torch, torch.distributed as dist
        dist.init_process_group("tpu_dist")
        part = torch.ones(2**36 // 4 // dist.get_world_size(), device="tpu")
        dist.all_reduce(part)
    """
    options = "--tpu v5e-4,v6e-16,v5e-16 --dry --price v6e-16=36 --price v5e-16=3.6"
    result, report = plan(script, options)
    small, fast, cheap = report["slices"]
    assert (result.returncode, report["tpu"], report["fits"]) == (0, "v5e-4", False)
    assert [each["ranks"] for each in report["slices"]] == [4, 16, 16]
    assert (fast["bound_by"], "dollars_per_1000_steps" in small) == ("links", False)
    assert cheap["dollars_per_1000_steps"] == pytest.approx(cheap["estimated_seconds_per_step"])
    assert "shortest on v6e-16, and cheapest on v5e-16" in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("plan", ["model", *COMPILERS], indirect=True)
def test_llama_8b_is_planned_as_one_of_32_ranks_in_little_memory(plan):
    measured = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))"
    result, report = plan(measured + LLAMA, "--tpu v6e-32 --dry --steps 2")
    assert (report["compiles"], report["ranks"]) == (True, 32)
    assert report["peak_split"]["parameters"] == pytest.approx(4 * 8.03e9 / 32, rel=0.01)
    assert int(result.stdout.split("VmHWM:")[1].split()[0]) * 1024 < 4e9


@pytest.mark.slow
def test_ranks_check_each_other_and_exchange_objects_in_a_dry_plan(plan):
    script = """if True:
        import torch, torch.distributed as dist
        dist.init_process_group()
        layers = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.BatchNorm1d(64))
        model = torch.nn.parallel.DistributedDataParallel(layers.to("tpu"))
        optimizer = torch.optim.SGD(model.parameters())
        dist.all_gather_object(names := [None] * 4, "rank")
        print(*names)
        while True:
            model(torch.randn(8, 64, device="tpu")).sum().backward()
            optimizer.step()
    """
    result, report = plan(script, "--tpu v6e-4 --dry --steps 4")
    assert result.stdout.startswith("rank rank rank rank\n"), result.stderr
    assert (result.returncode, report["steps"]) == (0, 4)
    assert report["seconds_by_kind"]["links"] > 0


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


def files_in(folder):
    return {
        file.relative_to(folder): (file.is_file() and file.read_bytes(), file.stat().st_mtime_ns)
        for file in folder.rglob("*")
    }


def test_a_dry_plan_leaves_rotated_checkpoints_as_they_were(plan, tmp_path):
    script = """if True:
        import os, pickle, shutil, sqlite3, subprocess, numpy
        import torch, torch.distributed.checkpoint as checkpoint
        from pathlib import Path
        from safetensors.torch import save_file
        saved, state = Path("saved").absolute(), {"x": torch.rand(3, device="tpu")}
        for step in (3, 4):
            (partial := saved / "partial").mkdir()
            torch.save(state, partial / "model.pt")
            save_file(state, partial / "model.safetensors")
            partial.rename(saved / f"step-{step}")
            while len(old := sorted(saved.glob("step-*"))) > 2:
                shutil.rmtree(old[0])
        checkpoint.save(state, checkpoint_id="saved/sharded")
        checkpoint.async_save(state, checkpoint_id="saved").result()
        numpy.save("saved/best.npy", state["x"].cpu().numpy())
        with open("saved/latest.tmp", "wb") as file:
            pickle.dump(state["x"].tolist(), file)
        os.replace("saved/latest.tmp", "saved/latest")
        print(*sorted(os.listdir("saved")))
        assert subprocess.run(["rm", "-r", "saved"], capture_output=True).returncode
        sqlite3.connect("saved/runs.db").execute("create table runs (loss)")
    """
    for name in ("step-1/model.pt", "step-2/model.pt", "best.npy", "latest", "runs.db"):
        (tmp_path / "saved" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "saved" / name).write_text("" if name == "runs.db" else "weights")
    before = files_in(tmp_path / "saved")
    result, _ = plan(script, "--tpu v6e-1 --dry")
    assert files_in(tmp_path / "saved") == before
    assert result.stdout.startswith("best.npy latest runs.db sharded step-3 step-4\n")
    assert result.stderr.count("is skipped") == 6
    assert "sqlite3.OperationalError" in result.stderr
    assert "native libraries are refused, to keep your files" in result.stderr


@pytest.mark.slow
def test_modules_in_a_loaders_workers_are_left_alone(plan):
    script = """if True:
        import torch
        model = torch.nn.Linear(4, 4).to("tpu")
        optimizer = torch.optim.SGD(model.parameters())
        augment = lambda rows: torch.nn.Tanh()(torch.stack(rows))
        loader = torch.utils.data.DataLoader(torch.ones(9, 4), num_workers=1, collate_fn=augment)
        for batch in loader:
            model(batch.to("tpu")).sum().backward()
            optimizer.step()
    """
    result, report = plan(script, "--tpu v6e-1 --dry --steps 3")
    assert (result.returncode, report["steps"]) == (0, 3)


def test_a_dry_plan_is_refused_where_the_kernel_cannot_guard_the_files(capsys, monkeypatch):
    monkeypatch.setattr("torchtpu._commands.landlock.version", lambda: 0)
    with pytest.raises(SystemExit, match="2"):
        main(["plan", "--tpu=v6e-1", "--dry", __file__])
    assert "add --unguarded" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tpu", "v6-8", __file__], "nearest names are v4-8, v6e-8"),
        (["--tpu", "v6e-8", "nowhere.py"], "no script 'nowhere.py'"),
        (["--tpu", "v6e-8", "--steps", "0", __file__], "from 1 up"),
        (["--tpu", "v6e-8", "--json", "no/such/plan.json", __file__], "folder that exists"),
        (["--tpu", "v6e-8", "--estimator", "libtpu", __file__], "the extra [tpu]"),
        (["--tpu", "v6e-8", "--estimator", "guess", __file__], "model or libtpu"),
        (["--tpu", "v6e-8", "--price", "v5e-8=1", __file__], "not among the slices"),
    ],
)
def test_a_wrong_call_exits_with_two(arguments, message, capsys, monkeypatch):
    monkeypatch.setenv("TORCH_TPU_BACKEND", "cpu")
    monkeypatch.setattr("torchtpu._host._PLUGINS", {})
    with pytest.raises(SystemExit, match="2"):
        main(["plan", *arguments])
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_plan_of_gpt2_agrees_with_the_benchmarks_estimate(tmp_path):
    from benchmarks.estimates import ours as estimate_step
    from benchmarks.workloads import GPT2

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
    run_python("-m", "torchtpu", "plan", *options, script, PYTHONPATH=str(ROOT))
    plan, estimate = json.loads((tmp_path / "plan.json").read_text()), estimate_step(GPT2)
    assert plan["cycles_per_step"] == pytest.approx(estimate.launched_cycles, rel=0.001)
    # A plan also holds the code of the first step's programs.
    assert plan["peak_hbm_bytes"] == pytest.approx(estimate.peak_hbm_bytes, rel=0.02)


SHARDED = """
import sys, torch, torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

class Layer(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()

torch.distributed.init_process_group("tpu_dist")
model = torch.nn.Sequential(*(Layer(4096, 4096, False) for _ in range(6))).to("tpu", torch.bfloat16)
for layer in model:
    fully_shard(layer)
fully_shard(model).forward = lambda x: [
    x := checkpoint(layer, x, use_reentrant=is_reentrant) if sys.argv[1:] else layer(x)
    for layer, is_reentrant in zip(model, [False, True] * 3)
][-1]
optimizer = torch.optim.SGD(model.parameters())
while True:
    x = torch.empty(16384, 4096, dtype=torch.bfloat16, device="tpu").normal_().requires_grad_()
    # This stands for a library that reads some integers to choose its way.
    assert (torch.arange(5, device="tpu").diff() == 1).all()
    model(x).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_a_steady_steps_collectives_are_hidden_and_recomputed_work_is_no_share_of_peak(plan):
    _, first = plan(SHARDED, "--tpu v6e-4 --dry --steps 1")
    result, steady = plan(SHARDED, "--tpu v6e-4 --dry --steps 5", "recomputing")
    assert (steady["steps"], steady["recompiles"]) == (5, []), result.stderr
    assert 0 < 4 * steady["seconds_by_kind"]["links"] < first["seconds_by_kind"]["links"]
    matmul = 2 * 16384 * 4096**2
    assert (first["flops_per_step"], first["recomputed_flops_per_step"]) == (18 * matmul, 0)
    assert steady["recomputed_flops_per_step"] == 6 * matmul
    needed = steady["share_of_peak_flops"] * steady["estimated_seconds_per_step"] * 918e12
    assert needed == pytest.approx(18 * matmul)
    assert "--xla_enable_async_all_gather=true" in steady["libtpu_flags"]
    assert "--xla_tpu_scoped_vmem_limit_kib=98304" in result.stdout


def test_long_attention_is_planned_as_splash_with_no_jax_and_on_tpu_8_too(plan):
    script = """if True:
        import sys, torch
        sys.modules["jax"] = None
        x = torch.empty(1, 8, 8192, 128, dtype=torch.bfloat16, device="tpu").normal_()
        torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True).sum().item()
    """
    result, report = plan(script, "--tpu v6e-1,tpu8t-1,8i-8 --dry")
    assert [each["tpu"] for each in report["slices"]] == ["v6e-1", "tpu8t-1", "tpu8i-8"]
    assert report["flops_per_step"] == 4 * 128 * 8 * (8192 * 8193 // 2), result.stderr
    assert 0.1 < report["share_of_peak_flops"] < 0.45


def test_a_server_is_planned_from_a_models_configuration(tmp_path, capsys):
    from transformers import Qwen3MoeConfig

    from torchtpu.__main__ import main

    Qwen3MoeConfig(num_hidden_layers=48, head_dim=128).save_pretrained(tmp_path)
    options = ["--serve", str(tmp_path), "--json", str(tmp_path / "plan.json")]
    assert main(["plan", "--tpu", "v6e-1,v6e-4", "--price", "v6e-4=10.8", *options]) == 0
    one, four = json.loads((tmp_path / "plan.json").read_text())
    # Qwen3-30B-A3B has 30.5 billion weights.
    assert (one["fits"], round(one["weight_bytes"] / 2e9, 1), four["fits"]) == (False, 30.5, True)
    assert four["dollars_per_million_tokens"] == pytest.approx(3000 / four["tokens_per_second"])
    assert "It does not fit" in capsys.readouterr().out
    assert main(["plan", "--tpu", "v6e-1", *options]) == 1
