import pytest
from parity import run_python

from torchtpu.__main__ import main
from torchtpu._commands import doctor


def test_a_fault_comes_with_its_remedy_and_the_rest_is_still_checked(capsys, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TORCH_TPU_CACHE_DIR", str(tmp_path / "file/cache"))
    assert main(["doctor"]) == 1
    *fine, fault = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in fine] == ["ok"] * 6
    assert "gradient matches" in fine[-1]
    assert fault.startswith("FAULT  Cache")
    assert "set TORCH_TPU_CACHE_DIR" in fault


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
