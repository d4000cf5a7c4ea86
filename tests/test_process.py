"""What happens at import, at first use, in a fork and at exit. Each test is a process."""

import shutil
from pathlib import Path

import pytest
from parity import run_script

import _torchtpu_chips
import torchtpu

FIRST_USE = """
import torch
try:
    torch.ones(1, device="tpu")
except RuntimeError as error:
    print(error)
"""
CPU_TRAINING = """
import torch
torch.manual_seed(0)
weight = torch.nn.Parameter(torch.ones(2))
weight.sum().backward()
torch.optim.AdamW([weight]).step()
"""


def test_only_the_first_use_starts_go_and_says_so():
    result = run_script(
        CPU_TRAINING
        + """
def loaded():
    maps = open("/proc/self/maps").read()
    return "libtorchtpu" in maps, "xla_cpu_pjrt" in maps
torch.accelerator.synchronize()
torch.accelerator.empty_cache()
assert torch.accelerator.device_count() == 1
print(torch.tpu.is_available(), loaded())
print(torch.ones(2, device="tpu").sum().item(), loaded())
unread = torch.ones(2, device="tpu") + 1
""",
        TORCH_TPU_BACKEND=" CPU ",
    )
    assert result.stdout == "True (False, False)\n2.0 (True, True)\n"
    assert result.stderr == "torchtpu: 'tpu' runs on XLA's CPU backend, not on a TPU\n"
    assert result.returncode == 0


def test_bad_settings_get_one_sentence_and_can_be_corrected():
    result = run_script(
        """
        import os, torchtpu, torch
        for name, value in [
            *(("TORCH_TPU_BACKEND", name) for name in ("gpu", "cuda", "tpu", "/no/plugin.so")),
            ("TORCH_TPU_FALLBACK", "never"),
            ("TORCH_TPU_CPU_DEVICES", "two"),
        ]:
            os.environ[name] = value
            try:
                torch.ones(1, device="tpu")
            except RuntimeError as error:
                print(error)
            del os.environ[name]
        print(torch.ones(1, device="tpu").item())
        """
    )
    remedies = ["auto, tpu, cuda, cpu", "the extra [cuda]", "unset it", "set TORCH_TPU_BACKEND"]
    remedies += ["warn, error", "whole number", "1.0"]
    for line, remedy in zip(result.stdout.splitlines(), remedies, strict=True):
        assert remedy in line


@pytest.mark.parametrize(("backend", "registered"), [("", False), ("cpu", True)])
def test_autoload_stands_back_for_a_gpu_unless_asked(backend, registered):
    result = run_script(
        """
        import torch, _torchtpu_autoload
        torch.cuda.device_count = lambda: 1
        _torchtpu_autoload.autoload()
        print(hasattr(torch, "tpu"))
        import torchtpu
        print(hasattr(torch, "tpu"))
        """,
        TORCH_DEVICE_BACKEND_AUTOLOAD="0",
        TORCH_TPU_BACKEND=backend,
    )
    assert result.stdout == f"{registered}\nTrue\n"


def test_a_forked_child_runs_cpu_code_and_is_refused_the_device():
    result = run_script(
        """
        import os, torch
        pending = torch.ones(2, device="tpu") + 1
        if os.fork() == 0:
            try:
                pending + 1
            except RuntimeError as error:
                print("spawn" in str(error), flush=True)
            del pending
            raise SystemExit
        print(os.wait()[1])
        loader = torch.utils.data.DataLoader([0, 6], num_workers=2, multiprocessing_context="fork")
        print(sum(batch.to("tpu") * pending for batch in loader).tolist())
        """
    )
    assert result.stdout == "True\n0\n[12.0, 12.0]\n", result.stderr


def test_a_signal_ends_a_wait_and_leaves_the_device_usable():
    result = run_script(
        """
        import signal, torch, traceback
        x = torch.full((1500, 1500), 1 / 1500, device="tpu")
        for _ in range(30):
            x = x @ x.clamp(max=1 / 1500)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        try:
            torch.tpu.synchronize()
        except KeyboardInterrupt as error:
            # A handler that ran during the wait was entered from the shim's callback.
            print("_registration.py" in traceback.format_tb(error.__traceback__)[-1])
        print(round(x[0].sum().item()))
        """
    )
    assert result.stdout == "True\n1\n", result.stderr


def test_a_failure_that_nobody_read_is_printed_at_exit():
    result = run_script(
        """
        import torch
        total = torch.ones(2, device="tpu")[torch.tensor([5])]
        for _ in range(3000):
            total = total + 1
        """
    )
    assert "out of bounds" in result.stderr
    assert result.returncode == 1


@pytest.fixture
def without_shim(tmp_path):
    """Settings for a copy of the package whose shim was built for some other torch."""
    package = shutil.copytree(Path(torchtpu.__file__).parent, tmp_path / "torchtpu")
    shutil.copytree(Path(_torchtpu_chips.__file__).parent, tmp_path / "_torchtpu_chips")
    for shim in package.glob("_native/shim-*.so"):
        shim.unlink()
    shim.with_name("shim-1.0.0.so").write_text("Loading this would fail.")
    return {"PYTHONPATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / "cache")}


def test_without_a_compiler_only_the_device_fails(without_shim):
    result = run_script(CPU_TRAINING + FIRST_USE, CXX="no-such-compiler", **without_shim)
    assert "install g++" in result.stdout, result.stderr


@pytest.mark.slow
def test_the_shim_is_built_once_for_another_torch(without_shim):
    script = "import torch; print(torch.ones(2, device='tpu').sum().item())"
    first, second = (run_script(script, **without_shim) for _ in range(2))
    assert first.stdout == second.stdout == "2.0\n"
    assert ("building" in first.stderr, "building" in second.stderr) == (True, False)
