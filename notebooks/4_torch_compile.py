import marimo

__generated_with = "0.26.1"
app = marimo.App(width="medium")


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    # `torch.compile`

    Plain PyTorch is called *eager*. On `tpu` its ops already run together, as programs. But Python
    still calls each op, and each is recorded, which counts when ops are small, as in decoding.
    `torch.compile` turns the whole model into one op. The table has the best time for a call of
    24 small layers.
    """)


@app.cell
def _():
    import marimo as mo
    import torch

    import torchtpu  # noqa: F401 (on a machine with a GPU, `import torch` is not enough)

    return mo, torch


@app.cell
def _(torch):
    from torch.utils.benchmark import Timer

    _layers = [torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.GELU()) for _ in range(24)]
    _model, _x = torch.nn.Sequential(*_layers).to("tpu"), torch.randn(1, 32).to("tpu")
    _runs, _ops, _best = {"eager": _model, "compiled": torch.compile(_model)}, {}, {}
    with torch.no_grad():
        for _name, _run in _runs.items():
            torch.testing.assert_close(_run(_x), _model(_x))
            torch.tpu.reset_stats()
            _run(_x).cpu()
            _ops[_name] = torch.tpu.stats()["ops"]
        # The two take turns, so that a busy moment of the machine does not decide the result.
        for _name, _run in [*_runs.items()] * 7:
            _time = Timer("run(x).cpu()", globals={"run": _run, "x": _x}).timeit(40).mean
            _best[_name] = min(_time, _best.get(_name, _time))
    measured = [
        {"mode": _name, "ops recorded": _ops[_name], "microseconds": round(_best[_name] * 1e6)}
        for _name in _runs
    ]
    return (measured,)


@app.cell
def _(measured, mo):
    mo.ui.table(measured, selection=None)


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    Next, [Planning for a TPU](?file=5_planning.py) asks whether a model fits on a chip.
    """)


if __name__ == "__main__":
    app.run()
