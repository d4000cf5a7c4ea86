import json
import os
import re
import sys
from pathlib import Path

import pytest
from parity import follow_the_tutorial, run_python, torchrun

from conformance.unserved import unserved_ops

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
# A sample's output is in the block right after it, or else in the comments of its prints.
SAMPLE = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.DOTALL)
SAMPLES = {
    f"{page.name}-{index}": sample
    for page in PAGES
    for index, sample in enumerate(SAMPLE.findall(page.read_text()))
    if page.name != "tutorial.md"
}
NUMBER = re.compile(r"(-?\d+\.\d+)")


def without_times(text):
    """A report's lines are in the order of their times."""
    lines = re.sub(r"(?m)^ *[\d.]+ s +", "", text).splitlines()
    return sorted(lines) if lines != text.splitlines() else lines


def parts_of(lines):
    pieces = NUMBER.split("\n".join(lines))
    return pieces[::2], list(map(float, pieces[1::2]))


@pytest.mark.parametrize(("code", "shown"), SAMPLES.values(), ids=SAMPLES)
@pytest.mark.usefixtures("first_sizes")
def test_a_code_sample_prints_what_the_page_says(code, shown, capsys, tmp_path):
    (script := tmp_path / "script.py").write_text(code)
    if "init_process_group" in code:
        printed = torchrun(2, script).stdout
    elif '"cuda"' in code:
        printed = run_python("-m", "torchtpu", "run", script).stdout
    elif "explain()" in code:
        printed = run_python("script.py", cwd=tmp_path).stdout.replace(f"{tmp_path}/", "")
    else:
        exec(code, {})
        printed = capsys.readouterr().out
    expected = without_times(shown) or re.findall(r"print\(.*\)  # (.*)", code)
    (words, numbers), (shown_words, shown_numbers) = map(
        parts_of, (without_times(printed), expected)
    )
    assert printed
    assert words == shown_words
    assert numbers == pytest.approx(shown_numbers, rel=0.02)


def test_the_tutorial_runs_as_written(tmp_path):
    follow_the_tutorial(Path(sys.executable).parent, os.environ["PATH"], tmp_path)


def anchors_of(page):
    titles = re.findall(
        r"(?m)^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    )
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_messages_name_each_section_of_the_page_of_errors_and_no_other():
    files = [*ROOT.glob("internal/**/*.go"), *ROOT.glob("src/torchtpu/**/*.py")]
    source = "".join(path.read_text() for path in files)
    named = {*re.findall(r'(?:errors\.md#|fault\.See\(")([a-z-]+)', source)}
    assert named == anchors_of(ROOT / "docs/errors.md") - {"errors"}


def test_each_row_of_from_cuda_names_a_test():
    tests = json.loads((ROOT / "tests/from_cuda.json").read_text())
    rows = re.findall(r"^\| (.*?) \|", (ROOT / "docs/from-cuda.md").read_text(), re.MULTILINE)
    assert {*rows} - {"Habit", "Library"} == {*tests}
    source = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    assert [name for name in tests.values() if f"def {name}(" not in source] == []


def test_the_list_of_ops_with_no_rule_goes_beyond_opinfo():
    unserved = {*unserved_ops()}
    assert "linalg_eig" in unserved
    assert not {"add", "view", "hardshrink", "stack", "_thnn_fused_gru_cell"} & unserved
    assert [
        name for name in unserved if f"`{name}`" not in (ROOT / "docs/support.md").read_text()
    ] == []
