import json
import re
from pathlib import Path

import pytest
from parity import run_python, torchrun

from conformance.unserved import unserved_ops

ROOT = Path(__file__).parent.parent
SAMPLES = {
    f"{page.name}-{index}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("code", SAMPLES.values(), ids=SAMPLES)
def test_a_code_sample_runs_and_prints(code, capsys, tmp_path):
    if "init_process_group" in code:
        (tmp_path / "sample.py").write_text(code)
        result = torchrun(2, tmp_path / "sample.py")
        assert (result.returncode, len(result.stdout.split())) == (0, 1), result.stderr
    elif '"cuda"' in code:
        (tmp_path / "sample.py").write_text(code)
        result = run_python("-m", "torchtpu", "run", tmp_path / "sample.py")
        assert (result.returncode, len(result.stdout.split())) == (0, 1), result.stderr
    else:
        exec(code, {})
        assert capsys.readouterr().out


def test_each_row_of_from_cuda_names_a_test():
    tests = json.loads((ROOT / "tests/from_cuda.json").read_text())
    rows = re.findall(r"^\| (.*?) \|", (ROOT / "docs/from-cuda.md").read_text(), re.MULTILINE)
    assert {*rows} - {"Habit", "Library"} == {*tests}
    source = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    assert [name for name in tests.values() if f"def {name}(" not in source] == []


def test_the_list_of_ops_with_no_rule_goes_beyond_opinfo():
    unserved = {*unserved_ops()}
    assert {"linalg_eig", "_standard_gamma_grad", "_dirichlet_grad"} <= unserved
    assert not {"add", "view", "hardshrink", "stack", "_thnn_fused_gru_cell"} & unserved
    assert "`_standard_gamma_grad`" in (ROOT / "docs/support.md").read_text()
