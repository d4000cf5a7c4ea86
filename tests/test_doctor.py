import sys

import pytest
from parity import run_python

from torchtpu.__main__ import main
from torchtpu._commands import doctor


def test_a_fault_comes_with_its_remedy_and_the_rest_is_still_checked(capsys, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TORCH_TPU_CACHE_DIR", str(tmp_path / "file/cache"))
    assert main(["doctor"]) == 1
    *fine, fault = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in fine] == ["ok"] * 7
    assert "gradient matches" in fine[-1]
    assert fault.startswith("FAULT  Cache")
    assert "set TORCH_TPU_CACHE_DIR" in fault


def test_torch_xla_is_noticed_unless_it_is_turned_off(monkeypatch, tmp_path):
    (tmp_path / "torch_xla.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(Exception, match="USE_TORCH_XLA=0"):
        doctor._libraries()
    monkeypatch.setenv("USE_TORCH_XLA", "0")
    assert "no torch_xla" in doctor._libraries()


@pytest.mark.parametrize("name", ["interface", "layouts", "precision", "rounding", "replay"])
def test_a_light_probe_finds_no_fault_here(name):
    doctor.probes.PROBES[name]()  # It raises AssertionError if its assumption fails.


def test_the_report_says_which_assumption_failed_or_hung(monkeypatch, tmp_path):
    script = """if True:
        import sys, time
        time.sleep(99) if sys.argv[1] == "ranks" else sys.exit(sys.argv[1] == "cache")
    """
    monkeypatch.setattr(doctor.probes, "COMMAND", [sys.executable, "-S", "-c", script])
    for name, value in {"_PROBE_SECONDS": 3, "_CHECKS": {}, "_SUITES": {}}.items():
        monkeypatch.setattr(doctor, name, value)
    assert main(["doctor", "--full", f"--report={tmp_path / 'report.md'}"]) == 1
    _, cache, ranks = (tmp_path / "report.md").read_text().split("FAILED. Assumed: ")
    assert (cache[:13], "it ended with 1" in cache) == ("An executable", True)
    assert (ranks[:6], "did not end within 3 s" in ranks) == ("A rank", True)


@pytest.mark.slow
def test_googles_package_is_named_and_torch_still_imports(tmp_path):
    (tmp_path / "torch_tpu.py").touch()
    result = run_python("-m", "torchtpu", "doctor", PYTHONPATH=str(tmp_path))
    assert "Google's torch-tpu takes it too" in result.stderr
    assert "pip uninstall torch-tpu" in result.stdout
    assert result.returncode == 1


def test_the_holder_of_a_chip_is_found(tmp_path):
    for process, target in {"7": "/dev/vfio/0", "8": "/dev/vfio/vfio", "9": "/dev/accel3"}.items():
        (tmp_path / process / "fd").mkdir(parents=True)
        (tmp_path / process / "fd/3").symlink_to(target)
    assert doctor.chip_holders(tmp_path) == {7, 9}


@pytest.mark.slow
def test_the_full_report_holds_conformance_and_benchmarks(tmp_path):
    result = run_python("-m", "torchtpu", "doctor", "--full", cwd=tmp_path, timeout=3000)
    report = (tmp_path / "torchtpu-report.md").read_text()
    assert result.returncode == 0, report
    assert "bfloat16" in report
    assert "| GPT step | tpu |" in report
