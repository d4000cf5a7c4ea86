import marimo

__generated_with = "0.26.1"
app = marimo.App(width="medium")


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    # Recording and caching

    An op only records its work. A read cuts the record into a program, which XLA compiles once.
    """)


@app.cell
def _():
    import marimo as mo
    import torch

    import torchtpu  # noqa: F401 (on a machine with a GPU, `import torch` is not enough)

    return mo, torch


@app.cell
def _(mo, torch):
    x = torch.ones(4, 4).to("tpu")
    with torch.tpu.capture_programs() as _programs:
        _unused = x.exp()
        del _unused
        (x @ x * 0.5).relu().cpu()
    mo.md(f"```mlir\n{_programs[0].stablehlo}```")
    return (x,)


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    That is the StableHLO that a TPU would get. `exp` is not in it, since nothing used its result.
    Nor is `0.5`: numbers are arguments, so another one needs no compile. Move the slider.
    """)


@app.cell
def _(mo):
    factor = mo.ui.slider(0.0, 2.0, 0.1, value=0.7, label="factor")
    factor
    return (factor,)


@app.cell
def _(factor, torch, x):
    torch.tpu.reset_stats()
    _result = (x @ x * factor.value).relu().cpu()
    counts = torch.tpu.stats()
    {"result": _result[0, 0].item(), "launches": counts["launches"], "compiles": counts["compiles"]}


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    Programs are also kept on disk. When you open this notebook again, the first one is loaded, and
    counts under `cache_hits`. `torchtpu cache` shows the folder.
    """)


if __name__ == "__main__":
    app.run()
