import marimo

__generated_with = "0.26.1"
app = marimo.App(width="medium")


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    # `torch.compile`

    Plain PyTorch is called *eager*. On `tpu` its ops already run together, as programs. But Python
    still calls each op, and each is recorded, which counts when ops are small, as in decoding.
    `torch.compile` turns the whole model into one op. The table times one call of 24 small layers.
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
    measured = []
    with torch.no_grad():
        for _name, _run in {"eager": _model, "compiled": torch.compile(_model)}.items():
            torch.testing.assert_close(_run(_x), _model(_x))
            _run(_x).cpu()
            torch.tpu.reset_stats()
            _run(_x).cpu()
            _ops = torch.tpu.stats()["ops"]
            _time = Timer("run(x).cpu()", globals={"run": _run, "x": _x}).timeit(200).mean
            measured.append(
                {"mode": _name, "ops recorded": _ops, "microseconds": round(_time * 1e6)}
            )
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
