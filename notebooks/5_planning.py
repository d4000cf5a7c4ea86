import marimo

__generated_with = "0.26.1"
app = marimo.App(width="medium")


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    # Planning for a TPU

    Will a model fit on a TPU, and how long will a step take? `torchtpu plan --dry` records a
    script without computing anything, and estimates both for a chip that is not there. Here it
    plans the GPT-2 preset of `examples/mingpt.py`.

    *HBM* is the chip's memory. Each estimate comes with its range, and the model fits only if the
    upper end does. Choose a batch of 128 to see what the plan advises when it does not.
    """)


@app.cell
def _():
    import json
    import subprocess
    import sys
    import tempfile
    from pathlib import Path

    import marimo as mo
    import matplotlib.pyplot as plt

    return Path, json, mo, plt, subprocess, sys, tempfile


@app.cell
def _(mo):
    tpu = mo.ui.dropdown(["v5e-1", "v6e-1", "v5p-8"], value="v6e-1", label="TPU")
    batch = mo.ui.dropdown([1, 8, 32, 128], value=8, label="batch")
    mo.hstack([tpu, batch], justify="start")
    return batch, tpu


@app.cell
def _(Path, batch, json, mo, subprocess, sys, tempfile, tpu):
    with tempfile.TemporaryDirectory() as _folder:
        _saved, _script = (
            Path(_folder, "plan.json"),
            mo.notebook_dir().parent / "examples/mingpt.py",
        )
        _command = [
            sys.executable,
            "-m",
            "torchtpu",
            "plan",
            "--tpu",
            tpu.value,
            "--dry",
            "--steps=3",
        ]
        _command += ["--json", _saved, _script.name, "--preset=gpt2", f"--batch={batch.value}"]
        _result = subprocess.run(_command, cwd=_script.parent, capture_output=True, text=True)
        mo.stop(not _saved.exists(), mo.callout(mo.plain_text(_result.stderr), "warn"))
        plan = json.loads(_saved.read_text())
    mo.plain_text(_result.stdout).style(max_height="32em", overflow="auto")
    return (plan,)


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    A step runs as some dozens of programs. The plot shows the memory at each of their launches. It
    rises as the forward pass saves activations, and falls as the backward pass uses them up.
    """)


@app.cell
def _(plan, plt):
    _kinds, _step = ["parameters", "optimizer_state", "gradients", "rest"], plan["memory_over_step"]
    _figure, _axes = plt.subplots(figsize=(9, 3), layout="constrained")
    _sizes = [[launch[kind] / 2**30 for launch in _step] for kind in _kinds]
    _axes.stackplot(range(len(_step)), _sizes, labels=_kinds, step="post")
    _axes.axhline(plan["hbm_bytes"] / 2**30, color="red", linestyle="--", label=plan["tpu"])
    _axes.set(xlabel="launches of a step", ylabel="GiB")
    _axes.legend()
    _figure


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    To plan a script of your own, run `torchtpu plan --tpu v6e-8 --dry --steps 5 train.py`, which
    `docs/planning.md` describes. Last, [Every chip from one cell](?file=6_every_chip.py) trains on
    several ranks.
    """)


if __name__ == "__main__":
    app.run()
