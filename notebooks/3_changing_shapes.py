import marimo

__generated_with = "0.26.1"
app = marimo.App(width="medium")


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    # Shapes that change

    XLA compiles for fixed sizes. When a size changes, it is padded to a bucket, and one program
    serves the whole bucket. Your tensors keep their true sizes and values.
    """)


@app.cell
def _():
    import marimo as mo
    import torch

    import torchtpu  # noqa: F401 (on a machine with a GPU, `import torch` is not enough)

    return mo, torch


@app.cell
def _():
    import matplotlib.pyplot as plt

    return (plt,)


@app.cell
def _(torch):
    _layer, _x = torch.nn.Linear(16, 16).to("tpu"), torch.randn(200, 16)
    built = {}
    torch.tpu.reset_stats()
    with torch.tpu.explain() as report:
        for _length in range(10, 200):
            _layer(_x[:_length].to("tpu")).softmax(0).amax().item()
            built[_length] = torch.tpu.stats()["compiles"] + torch.tpu.stats()["cache_hits"]
    return built, report


@app.cell
def _(built, plt):
    _figure, _axes = plt.subplots(figsize=(9, 3), layout="constrained")
    _axes.step(list(built), list(built.values()), where="post")
    _axes.set(xlabel="length", ylabel="programs so far", ylim=(0, None))
    _figure


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    `explain()` names the line and the cause of each compile, host read and fallback:
    """)


@app.cell
def _(mo, report):
    mo.plain_text(str(report))


if __name__ == "__main__":
    app.run()
