from pathlib import Path

import pytest
from parity import run_script

NOTEBOOKS = Path(__file__).parent.parent / "notebooks"
# What must hold of each notebook's variables once it has run.
LESSONS = {
    "1_first_steps": "losses[-1] < losses[0] / 10 and counts['programs'] < 9"
    " and 400 <= counts['launches'] < 1000",
    "2_recording_and_caching": "(counts['launches'], counts['compiles']) == (1, 0)"
    " and [(run['compiles'], run['cache_hits']) for run in runs] == [(1, 0), (0, 1)]",
    "3_changing_shapes": "compiles[0] < compiles[-1] < 10 and 'from 33 to 64' in str(causes)",
    "4_torch_compile": "measured[1]['ops recorded'] < measured[0]['ops recorded']",
    "5_planning": "plan['peak_split']['parameters'] > 4 * 124e6",
    "6_every_chip": "len(models) == 2 and all((m.weight - 1).abs().max() < 0.01 for m in models)",
}


def lessons_shown(name, runs, cache):
    result = run_script(
        f"""
        import importlib
        for _ in range({runs}):
            _, variables = importlib.import_module({name!r}).app.run()
            print("Lesson:", eval({LESSONS[name]!r}, dict(variables)))
        """,
        PYTHONPATH=str(NOTEBOOKS),
        TORCH_TPU_FALLBACK="error",
        TORCH_TPU_CACHE_DIR=str(cache),
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.count("Lesson: True")


def test_the_first_notebook_runs_headless():
    assert lessons_shown("1_first_steps", 1, "off") == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.stem for path in NOTEBOOKS.glob("[0-9]*.py")))
def test_a_notebook_shows_its_lesson_again_on_a_rerun_and_on_a_warm_cache(name, tmp_path):
    assert lessons_shown(name, 2, tmp_path / "cache") == 2
    assert lessons_shown(name, 1, tmp_path / "cache") == 1
