import marimo

__generated_with = "0.26.1"
app = marimo.App(width="medium")


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    # Every chip from one cell

    A process has one chip, so a host with eight needs eight processes, which are called *ranks*.
    `torch.tpu.launch` starts them, runs a function of this notebook on each, and returns the
    results. It works the same way in Jupyter, on Kaggle and on Colab.

    On a TPU, do not use the device in any other cell: the notebook would keep a chip that a rank
    needs. So the model below starts on the CPU, and each rank moves its own copy.
    """)


@app.cell
def _():
    import marimo as mo
    import torch

    import torchtpu  # noqa: F401 (on a machine with a GPU, `import torch` is not enough)

    return mo, torch


@app.cell
def _(torch):
    def train(rank, model):
        torch.distributed.init_process_group("tpu_dist")
        # Each rank draws batches of its own, and DDP averages their gradients.
        torch.manual_seed(rank)
        shared = torch.nn.parallel.DistributedDataParallel(model.to("tpu"))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(50):
            x = torch.randn(16, 4, device="tpu")
            loss = (shared(x) - x.sum(1, keepdim=True)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"rank {rank} ends with a loss of {loss.item():.1e}")
        return model

    return (train,)


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    Two ranks work on any machine. Leave `nprocs` out to get one for each chip. The models come back
    on the CPU, and have all learnt that each input counts once.
    """)


@app.cell
def _(torch, train):
    models = torch.tpu.launch(train, args=(torch.nn.Linear(4, 1),), nprocs=2)
    [model.weight.tolist() for model in models]


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    That is the last notebook. If your cells were written for CUDA, call `torch.tpu.as_cuda()` in
    the first one, and they and their ranks need no edit.
    """)


if __name__ == "__main__":
    app.run()
