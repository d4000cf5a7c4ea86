"""The contracts that `make lint` holds Python's imports to can each be broken."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    ("file", "line", "broken"),
    [
        ("torchtpu/_host.py", "", None),
        ("torchtpu/_host.py", "import _torchtpu_autoload", "The autoload is above the package"),
        ("torchtpu/_shim.py", "from torchtpu import _runtime", "The package's layers"),
        ("torchtpu/_in_no_layer.py", "", "The package's layers"),
        ("torchtpu/tpu/devices.py", "from torchtpu.tpu import memory", "No circle within a folder"),
        ("torchtpu/tpu/amp.py", "from torchtpu.tpu import init", "the __init__ that imports it"),
        ("torchtpu/_groups.py", "from torchtpu import _patching", "and _patches alone"),
        ("torchtpu/_groups.py", "from unittest import mock", "does not use unittest"),
    ],
)
def test_an_import_that_points_the_wrong_way_is_refused(file, line, broken, tmp_path):
    shutil.copytree(ROOT / "src", tmp_path / "src", ignore=shutil.ignore_patterns("_native"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    with (tmp_path / "src" / file).open("a") as source:
        print(line, file=source)
    result = subprocess.run(
        [Path(sys.executable).with_name("lint-imports"), "--no-cache"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(tmp_path / "src"), "COLUMNS": "200"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == bool(broken), result.stdout
    assert not broken or f"{broken} BROKEN" in result.stdout
