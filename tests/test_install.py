"""Installs the last commit as users would, and runs the models outside the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.slow
@pytest.mark.libtpu
def test_a_git_url_installs_and_runs_the_models(tmp_path):
    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    python = tmp_path / "venv/bin/python"
    run(sys.executable, "-m", "uv", "venv", "--python", sys.executable, "venv")
    requirements = [
        f"torchtpu-go[tpu] @ git+file://{ROOT}",
        "pytest",
        "torchvision",
        "transformers",
    ]
    run(sys.executable, "-m", "uv", "pip", "install", "--python", python, *requirements)
    for name in ("tests/test_models.py", "tests/parity.py", "examples/gpt.py"):
        shutil.copy(ROOT / name, tmp_path)

    assert str(tmp_path) in run(python, "-c", "import torchtpu; print(torchtpu.__file__)")
    assert "4 passed" in run(python, "-m", "pytest", "test_models.py", "-k", "the_cpu or v6e")
