"""Ranks that are started from a notebook."""

import importlib.util
import os
import re
import sys
import time

import psutil
import pytest
import torch
from jupyter_client.manager import start_new_kernel
from parity import run_script

from torchtpu import _runtime

DEFINITIONS = """
import os, time, torch, torch.distributed as dist
SCALE = 2

class Model(torch.nn.Linear):
    def forward(self, x):
        return SCALE * super().forward(x)

def train(rank, model, seconds):
    dist.init_process_group()
    wrapped = torch.nn.parallel.DistributedDataParallel(model.to("tpu"))
    print(f"rank {rank} of {dist.get_world_size()} is ready\\n", end="")
    time.sleep(seconds)
    wrapped(torch.full((1, 1), rank + 1.0, device="tpu")).sum().backward()
    torch.optim.SGD(model.parameters(), 1).step()
    return wrapped

model = Model(1, 1, bias=False).to("tpu")
torch.nn.init.zeros_(model.weight).item()
"""


class Notebook:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def run(self, cell, interrupt_at=None):
        """Return a cell's output, which ends with its error if it has one."""
        shown = []

        def show(message):
            content = message["content"]
            shown.append(content.get("text") or content.get("evalue") or content.get("ename", ""))
            if interrupt_at and "text" in content and interrupt_at("".join(shown)):
                self.manager.interrupt_kernel()

        self.client.execute_interactive(cell, output_hook=show, timeout=240)
        return "".join(shown)

    def children(self):
        return psutil.Process(self.manager.provisioner.pid).children(recursive=True)


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    kaggle = {"KAGGLE_KERNEL_RUN_TYPE": "Interactive", "PJRT_DEVICE": "TPU"}
    variables = {**os.environ, **kaggle, "TORCH_TPU_CPU_DEVICES": "1", "GLOO_SOCKET_IFNAME": "lo"}
    manager, client = start_new_kernel(env=variables, cwd=tmp_path)
    yield Notebook(manager, client)
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_two_ranks_train_a_notebooks_model_after_an_interrupt(notebook):
    assert "runs on XLA" in notebook.run(DEFINITIONS)
    cell = "models = torch.tpu.launch(train, (model, {}), nprocs=2)"
    shown = notebook.run(cell.format(600), lambda text: text.count("is ready") == 2)
    assert (shown.endswith("KeyboardInterrupt"), notebook.children()) == (True, [])
    shown = notebook.run(cell.format(0))
    assert sorted(re.findall(r"rank (\d) of 2 is ready", shown)) == ["0", "1"], shown
    assert notebook.children() == []
    # The class is still the notebook's own, so it sees the notebook's variables.
    check = "SCALE = 10; print([(type(m) is Model, m(torch.ones(1)).item()) for m in models])"
    assert notebook.run(check) == "[(True, -30.0), (True, -30.0)]\n"
    notebook.run("torch.tpu.as_cuda()")
    assert "<cell>:2: print(x.is_cuda)" in notebook.run("x = model.weight.cuda()\nprint(x.is_cuda)")


FRAMEWORKS = """
import accelerate, lightning

def with_accelerate(word):
    accelerator = accelerate.Accelerator()
    ranks = accelerator.gather(torch.tensor([accelerator.process_index], device=accelerator.device))
    accelerator.print(word, ranks.device.type, ranks.tolist(), accelerator.mixed_precision)

def with_fabric(fabric):
    return fabric.all_gather(torch.ones(1)).sum().item(), fabric.device.type

class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
    def training_step(self, batch, index):
        assert batch.is_tpu
        return self.weight * batch.sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1)

accelerate.notebook_launcher(with_accelerate, ("gathered",), 2, mixed_precision="bf16")
print("fabric", *lightning.Fabric(devices=2).launch(with_fabric))
lit = Lit()
trainer = lightning.Trainer(devices=2, max_epochs=1, logger=False, enable_progress_bar=False)
trainer.fit(lit, torch.utils.data.DataLoader(torch.tensor([1.0, 3.0])))
print("weight", lit.weight.item())
"""


@pytest.mark.slow
def test_accelerate_and_lightning_launch_from_a_notebook_on_kaggle(notebook):
    notebook.run(DEFINITIONS)
    shown = notebook.run(FRAMEWORKS)
    for line in ("gathered tpu [0, 1] bf16", "fabric 2.0 tpu", "weight -2.0"):
        assert line in shown, shown


def test_the_first_failure_is_raised_and_the_other_ranks_are_stopped():
    def work(rank):
        if rank == 0:
            time.sleep(600)
        raise KeyError("größe")

    with pytest.raises(RuntimeError, match=r"(?s)rank 1 failed.*KeyError: 'größe'"):
        torch.tpu.launch(work, nprocs=2)
    assert not [each for each in psutil.Process().children() if "_ranks" in str(each.cmdline())]


def test_a_rank_that_dies_is_named():
    with pytest.raises(RuntimeError, match=r"rank 0 ended before .* \(exit status 3\)"):
        torch.tpu.launch(lambda _: sys.exit(3), nprocs=1)
    with pytest.raises(ValueError, match="nprocs must be"):
        torch.tpu.launch(print, nprocs=0)


def test_a_function_from_a_file_that_is_not_on_the_path(tmp_path, monkeypatch):
    (tmp_path / "work.py").write_text("BASE = 5\ndef work(rank):\n    return BASE + rank")
    spec = importlib.util.spec_from_file_location("off_the_path", tmp_path / "work.py")
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    assert torch.tpu.launch(module.work, nprocs=1) == [5]


def test_a_script_needs_no_guard_and_has_a_rank_for_each_device():
    function = "lambda rank: torch.tensor(rank + torch.tpu.current_device()).tpu()"
    script = f"import torch; print(torch.tpu.launch({function}))"
    result = run_script(script, TORCH_TPU_CPU_DEVICES="2")
    assert result.stdout == "[tensor(0), tensor(1)]\n", result.stderr


def test_a_process_that_holds_a_chip_is_told_what_to_do(monkeypatch):
    monkeypatch.setitem(_runtime.describe(), "platform", "tpu")
    with pytest.raises(RuntimeError, match=r"holds a chip.*Restart the kernel"):
        torch.tpu.launch(print, nprocs=2)
