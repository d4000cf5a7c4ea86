"""Accelerate, Trainer, TRL and Lightning on several ranks, and how ranks are started and placed."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch
from parity import run_python, run_script, torchrun

from torchtpu import _host

slow = pytest.mark.slow
RANKS = Path(__file__).parent / "ranks"
ACCELERATE = Path(sys.executable).with_name("accelerate")
HUGGING_FACE = ["accelerate", "trainer", "sft", "dpo"]
LIGHTNING = ["trainer", "trainer_resumed", "fabric", "fabric_resumed"]
ALONE = {"TORCH_TPU_FALLBACK": "error", "HF_HUB_OFFLINE": "1"}


def assert_passed(result, checks, count):
    assert result.returncode == 0, result.stderr
    # One rank's report may land within a line of the other's log.
    assert sorted(re.findall(r"passed (\S+)\n", result.stdout)) == sorted(checks * count)


def and_resumed(*libraries):
    return [check for library in libraries for check in (library, f"{library}:resumed")]


@pytest.mark.parametrize(
    ("style", "checks"),
    [
        pytest.param("ddp", ["accelerate", "trainer:resumed"], id="sample"),
        pytest.param("ddp", and_resumed(*HUGGING_FACE), id="ddp", marks=slow),
        pytest.param("fsdp2", and_resumed(*HUGGING_FACE), id="fsdp2", marks=slow),
    ],
)
def test_hugging_face_under_torchrun(style, checks, tmp_path):
    result = torchrun(2, RANKS / "hugging_face.py", tmp_path, style, *checks, HF_HUB_OFFLINE="1")
    assert_passed(result, checks, 2)


@slow
@pytest.mark.parametrize(
    ("style", "flags"),
    [("ddp", []), ("fsdp2", ["--use_fsdp", "--fsdp_version=2"])],
    ids=["ddp", "fsdp2"],
)
def test_hugging_face_under_accelerate_launch(style, flags, tmp_path):
    launcher = [ACCELERATE, "launch", "--num_processes=2", "--main_process_port=0", *flags]
    checks = and_resumed(*HUGGING_FACE)
    script = [RANKS / "hugging_face.py", tmp_path, style, *checks]
    assert_passed(run_python(*launcher, *script, HF_HOME=str(tmp_path), **ALONE), checks, 2)


@pytest.mark.parametrize(
    ("flags", "visible", "expected"),
    [
        ([], "", (8, True)),
        (["--tpu"], "2,3", (2, True)),
        (["--num_processes=4"], "", (4, True)),
        (["--num_processes=1"], "", (1, False)),
        (["--num_machines=2"], "", (16, True)),
        (["--cpu"], "", (1, False)),
    ],
)
def test_accelerate_launch_starts_a_rank_for_each_chip(flags, visible, expected, monkeypatch):
    from accelerate.commands import launch

    monkeypatch.setattr(_host, "find_tpus", lambda: ["0x006f"] * 8)
    monkeypatch.setattr(launch, "default_config_file", "")
    monkeypatch.setenv("TPU_VISIBLE_CHIPS", visible)
    started = []
    for name in ("simple_launcher", "multi_gpu_launcher"):
        monkeypatch.setattr(launch, name, lambda args, name=name: started.append((args, name)))
    launch.launch_command(launch.launch_command_parser().parse_args([*flags, "train.py"]))
    [(args, name)] = started
    assert (args.num_processes, name == "multi_gpu_launcher") == expected


def test_torchrun_starts_a_rank_for_each_chip(monkeypatch):
    from torch.distributed import run

    monkeypatch.setattr(_host, "find_tpus", lambda: ["0x006f"] * 8)
    assert _host.expected_devices() == 1
    assert [run.determine_local_world_size(asked) for asked in ("tpu", "auto", "3")] == [8, 8, 3]


@slow
def test_ranks_never_train_apart_with_an_accelerate_that_does_not_fit(tmp_path):
    (script := tmp_path / "train.py").write_text(
        """if True:
        import accelerate, torch
        method = accelerate.PartialState._prepare_backend
        del accelerate.PartialState._prepare_backend
        import torchtpu
        accelerate.PartialState._prepare_backend = method
        accelerator = accelerate.Accelerator()
        model = torch.nn.Linear(4, 1)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        accelerator.backward(model(torch.ones(4, device=accelerator.device)).sum())
        optimizer.step()
        """
    )
    result = torchrun(2, script, TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    assert "each rank would train a model of its own" in result.stderr
    assert result.returncode != 0


@pytest.mark.parametrize(
    ("count", "settings", "checks"),
    [
        pytest.param(2, {}, ["trainer", "fabric"], id="sample"),
        pytest.param(2, {"accelerator": "tpu"}, LIGHTNING, id="ddp", marks=slow),
        pytest.param(2, {"grid": [2, 1]}, LIGHTNING, id="fsdp2", marks=slow),
        pytest.param(4, {"grid": [2, 2]}, LIGHTNING, id="grid", marks=slow),
    ],
)
def test_lightning_under_torchrun(count, settings, checks, tmp_path):
    script = [RANKS / "lit.py", tmp_path, json.dumps(settings), *checks]
    assert_passed(torchrun(count, *script, RANKS=str(count)), checks, count)


@slow
@pytest.mark.parametrize(
    ("settings", "checks", "reports"),
    [
        ({}, LIGHTNING, 1),
        ({"accelerator": "tpu", "package": "pytorch_lightning"}, LIGHTNING, 1),
        ({"accelerator": "tpu", "devices": 2}, LIGHTNING, 2),
        ({"devices": 2, "strategy": "ddp_spawn"}, ["trainer"], 1),
        ({"devices": 2, "strategy": "ddp_fork"}, ["trainer"], 1),
    ],
    ids=["auto", "pytorch_lightning", "ddp", "ddp_spawn", "ddp_fork"],
)
def test_lightning_starts_its_own_ranks(settings, checks, reports, tmp_path):
    script = [RANKS / "lit.py", tmp_path, json.dumps(settings), *checks]
    result = run_python(*script, RANKS=str(settings.get("devices", 1)), **ALONE)
    assert_passed(result, checks, reports)


@slow
def test_lightning_takes_precisions_and_devices_as_for_cuda():
    result = run_script(
        """
        import lightning as L, pytest, torch
        for precision, dtype in [("bf16-mixed", torch.bfloat16), ("16-mixed", torch.float16)]:
            for runner in (L.Fabric(precision=precision), L.Trainer(precision=precision)):
                plugin = getattr(runner, "precision_plugin", None) or runner.strategy.precision
                with plugin.forward_context():
                    x = torch.ones(2, 2, device=runner.strategy.root_device)
                    assert ((x @ x).dtype, x.device.type) == (dtype, "tpu")
                assert dtype == torch.bfloat16 or plugin.scaler.is_enabled()
        assert L.Trainer(accelerator="cpu").strategy.root_device.type == "cpu"
        assert L.Trainer(devices=[0, 1]).num_devices == L.Trainer(devices="2").num_devices == 2
        with pytest.raises(ValueError, match="TPU_VISIBLE_CHIPS"):
            L.Trainer(devices=[1])
        """
    )
    assert result.returncode == 0, result.stderr
    assert "CUDA is not available" not in result.stderr


@slow
@pytest.mark.parametrize(("wanted", "expected"), [("1", "XLA"), ("0", "TorchTPU")])
def test_lightning_keeps_an_installed_torch_xla(wanted, expected, tmp_path):
    (tmp_path / "torch_xla.py").touch()
    script = """
        from lightning.fabric.accelerators import ACCELERATOR_REGISTRY as fabric
        from lightning.pytorch.accelerators import AcceleratorRegistry as trainer
        print(*(registry["tpu"]["accelerator"].__name__ for registry in (fabric, trainer)))
    """
    result = run_script(script, PYTHONPATH=str(tmp_path), USE_TORCH_XLA=wanted)
    assert result.stdout.split() == [f"{expected}Accelerator"] * 2, result.stderr


@slow
def test_a_lightning_that_does_not_fit_is_refused_and_one_that_knows_tpu_is_left_alone():
    script = """
        import lightning as L, pytest
        from lightning.pytorch.accelerators import AcceleratorRegistry, CPUAccelerator
        AcceleratorRegistry.register("tpu", CPUAccelerator, override=True)
        del L.fabric.strategies.DDPStrategy._determine_ddp_device_ids
        import torchtpu
        for name in ("tpu", "auto"):
            with pytest.raises(RuntimeError, match="there is no .*_determine_ddp_device_ids"):
                L.Fabric(accelerator=name)
        assert L.Fabric(accelerator="cpu").device.type == "cpu"
        assert AcceleratorRegistry["tpu"]["accelerator"] is CPUAccelerator
    """
    result = run_script(script, TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    assert result.returncode == 0, result.stderr


@slow
def test_an_adapter_loads_only_with_its_library_whichever_imports_torch():
    result = run_script(
        """
        import sys
        from transformers import Trainer
        import torch
        torch.tpu.init()
        print(hasattr(Trainer._save_rng_state, "__wrapped__"))
        print(*sorted(name[19:] for name in sys.modules if name.startswith("torchtpu._adapters.")))
        """
    )
    assert result.stdout == "True\naccelerate batching transformers\n", result.stderr


def test_contiguous_submeshes_keep_the_ranks_of_a_host_together(monkeypatch):
    # Four hosts of two chips by two, in a slice of four by four.
    places = [[r // 4 % 2 * 2 + r % 2, r // 8 * 2 + r // 2 % 2, 0, 0] for r in range(16)]
    gathered = iter([places, places, [rank - rank % 4 for rank in range(16)]])
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 16)
    monkeypatch.setattr(
        torch.distributed,
        "all_gather_object",
        lambda out, _: out.__setitem__(slice(16), next(gathered)),
    )
    plain, together = (
        torch.tpu.distributed.topology_aware_mesh((16,), contiguous_submeshes=asked) // 4
        for asked in (False, True)
    )
    assert len(plain.unique_consecutive()) > len(together.unique_consecutive()) == 4
