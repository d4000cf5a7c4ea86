"""TorchTitan's own trainer. Each layout takes up the first checkpoint of one uncompiled process.

It compiles the regions that the model names, and must follow that process's remaining steps. Most
of the time goes on compiling, so the runs share a cache, and XLA leaves its code unoptimised.
"""

import functools
import json
import re
import shutil
from pathlib import Path

import pytest
from parity import torchrun
from torch.testing import assert_close

slow = pytest.mark.slow
RANKS = Path(__file__).parent / "ranks"
LLAMA = {"model": "llama"}
# Its first layer is dense, and the others are mixtures of experts.
DEEPSEEK = {"model": "deepseek", "layers": 2}
# An expert's gradient is rounded to bfloat16 in each microbatch. Under expert parallelism that
# holds a row from each of two ranks, so the one process takes two rows at a time.
QWEN = {"model": "qwen", "layers": 1, "rows": 2}
TENSOR = {"tensor_parallel_degree": 2}
CONTEXT = {"context_parallel_degree": 2}
EXPERT = {"expert_parallel_degree": 2}
PIPELINE = {"pipeline_parallel_degree": 2, "num_pp_microbatches": 2}
INTERLEAVED = {**PIPELINE, "pipeline_parallel_schedule": "Interleaved1F1B"}


def train(count, folder, checkpoint=None, **recipe):
    """Return each step's loss and gradient norm."""
    if checkpoint:
        shutil.copytree(checkpoint, folder / "checkpoint" / checkpoint.name)
    command = [
        "-m",
        "torchtitan.train",
        "--module=titan",
        "--config=recipe",
        "--output-dir",
        folder,
    ]
    result = torchrun(
        count,
        *command,
        RECIPE=json.dumps(recipe),
        PYTHONPATH=str(RANKS),
        TORCH_TPU_CACHE_DIR=str(folder.parent / "titan-cache"),
        XLA_FLAGS="--xla_backend_optimization_level=0",
    )
    assert result.returncode == 0, result.stderr
    assert "TPU memory usage" in result.stdout
    assert recipe.get("eager") or re.search(r"compiled graphs: [1-9]", result.stdout)
    # A rank without the pipeline's last stage reports a loss of -1.
    lines = re.findall(r"step: +(\d+) +loss: +([\d.]+) +grad_norm: +([\d.]+)", result.stdout)
    return {int(step): (float(loss), float(norm)) for step, loss, norm in lines}


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    @functools.cache
    def run(**model):
        folder = tmp_path_factory.mktemp("alone")
        return train(1, folder, eager=True, **model), folder / "checkpoint" / "step-1"

    return run


def case(name, count, model, layout):
    return pytest.param(count, model, layout, id=name, marks=slow)


@pytest.mark.parametrize(
    ("count", "model", "layout"),
    [
        case("eager", 2, {**LLAMA, "layers": 1}, {"eager": True}),
        case("fsdp", 2, LLAMA, {}),
        case("tensor", 2, LLAMA, TENSOR),
        case("context", 2, LLAMA, CONTEXT),
        case("context-flex", 2, {**LLAMA, "attention": "flex"}, CONTEXT),
        case("pipeline", 2, LLAMA, PIPELINE),
        case("pipeline-interleaved", 2, LLAMA, INTERLEAVED),
        case("fsdp-tensor", 4, LLAMA, TENSOR),
        case("fsdp-context", 4, LLAMA, CONTEXT),
        case("fsdp-pipeline", 4, LLAMA, PIPELINE),
        case("experts-fsdp", 2, DEEPSEEK, {}),
        case("experts-tensor", 2, DEEPSEEK, {**TENSOR, **EXPERT}),
        case("experts-expert", 2, DEEPSEEK, EXPERT),
        case("experts-fsdp-expert", 4, DEEPSEEK, EXPERT),
        case("qwen-expert", 2, QWEN, {**EXPERT, "rows": 1}),
    ],
)
def test_a_layout_follows_one_process(count, model, layout, one_process, tmp_path):
    expected, checkpoint = one_process(**model)
    actual = train(count, tmp_path, checkpoint, resharded=True, **model | layout)
    # The log rounds a gradient norm to four places.
    assert_close(actual, {step: expected[step] for step in (2, 3, 4)}, rtol=1e-4, atol=1e-4)


@slow
@pytest.mark.parametrize("model", [LLAMA, DEEPSEEK | EXPERT], ids=["llama", "experts"])
def test_a_resumed_run_in_bfloat16_repeats_an_unbroken_one(model, tmp_path):
    recipe = {**model, "layers": 2, "dtype": "bfloat16"}
    unbroken = train(2, tmp_path / "unbroken", **recipe)
    resumed = train(2, tmp_path / "resumed", tmp_path / "unbroken/checkpoint/step-2", **recipe)
    assert resumed == {step: unbroken[step] for step in (3, 4)}
