"""Installs the last commit as users would, and runs the tutorial outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from parity import follow_the_tutorial

ROOT = Path(__file__).parent.parent
UV = [sys.executable, "-m", "uv"]


@pytest.fixture(scope="module")
def distributions(tmp_path_factory):
    clone = tmp_path_factory.mktemp("clone")
    subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
    subprocess.run([sys.executable, "-m", "hatchling", "build"], cwd=clone, check=True)
    return clone / "dist"


@pytest.mark.slow
@pytest.mark.parametrize("source", ["*.whl", "*.tar.gz", "git"])
def test_an_install_runs_the_tutorial(source, distributions, tmp_path):
    def run(*command):
        # A wheel must not need Go.
        path = "/nowhere" if source == "*.whl" else os.environ["PATH"]
        environment = {**os.environ, "PATH": path}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    python = tmp_path / "venv/bin/python"
    package = f"git+file://{ROOT}" if source == "git" else next(distributions.glob(source))
    run(*UV, "venv", "--python", sys.executable, "venv")
    run(*UV, "pip", "install", "--python", python, package, "transformers")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")

    assert str(tmp_path) in run(python, "-c", "import torchtpu; print(torchtpu.__file__)")
    follow_the_tutorial(python.parent, "/usr/bin:/bin", tmp_path)
    assert "Paris" in run(python, "examples/demo.py", "--steps=20")
