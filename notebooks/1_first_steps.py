import marimo

__generated_with = "0.26.1"
app = marimo.App(width="medium")


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    # First steps

    `tpu` is a device like `cuda`. With no TPU, XLA's CPU or GPU backend stands in for it.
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
    torch.tpu.get_device_properties()


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    Train as you always do. Nothing marks a step, and nothing wraps the model.
    """)


@app.cell
def _(torch):
    torch.manual_seed(0)
    x = torch.linspace(-3, 3, 256, device="tpu").unsqueeze(1)
    y = (2 * x).sin() + 0.1 * torch.randn_like(x)
    model = torch.nn.Sequential(torch.nn.Linear(1, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
    _optimizer = torch.optim.AdamW(model.to("tpu").parameters(), lr=0.03)
    losses = []
    for _ in range(400):
        _optimizer.zero_grad()
        _loss = (model(x) - y).square().mean()
        _loss.backward()
        _optimizer.step()
        losses.append(_loss.item())
    return losses, model, x, y


@app.cell
def _(losses, model, plt, x, y):
    _figure, (_left, _right) = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
    _left.semilogy(losses)
    _left.set(xlabel="step", ylabel="loss")
    _right.plot(x.cpu(), y.cpu(), ".", x.cpu(), model(x).detach().cpu())
    _right.legend(["data", "model"])
    _figure


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    All those steps took only a few compiles:
    """)


@app.cell
def _(losses, torch):
    {"steps": len(losses), **torch.tpu.stats()}


if __name__ == "__main__":
    app.run()
