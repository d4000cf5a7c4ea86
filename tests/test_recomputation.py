"""A step that does not fit drops activations and computes them again, with the same results."""

import contextlib
import copy
import gc
import re

import pytest
import torch
import torchvision
import transformers as hf
from parity import run_script
from torch import nn

slow = pytest.mark.slow
pytestmark = pytest.mark.usefixtures("first_sizes")


@contextlib.contextmanager
def room_for(size):
    gc.collect()
    total = torch.tpu.get_device_properties().total_memory
    torch.tpu.set_per_process_memory_fraction((torch.tpu.memory_allocated() + size) / total)
    try:
        yield
    finally:
        torch.tpu.set_per_process_memory_fraction(1.0)


def train(model, loss_of, batches):
    """Return each step's gradients and the last buffers, and the memory that the steps took."""
    torch.manual_seed(1)
    optimizer, results = torch.optim.SGD(model.parameters(), lr=0.01), []
    gc.collect()
    before = torch.tpu.memory_allocated()
    torch.tpu.reset_peak_memory_stats()
    for batch in batches:
        loss_of(model, batch.to("tpu")).backward()
        results.append([weight.grad.cpu() for weight in model.parameters()])
        optimizer.step()
        optimizer.zero_grad()
    results.append([buffer.cpu() for buffer in model.buffers()])
    return results, torch.tpu.max_memory_allocated() - before


def assert_trains_in(share, model, loss_of, batches):
    expected, needed = train(copy.deepcopy(model).to("tpu"), loss_of, batches)
    assert torch.tpu.stats()["recomputed_bytes"] == 0
    model = model.to("tpu")
    with room_for(share * needed):
        actual, taken = train(model, loss_of, batches)
    torch.testing.assert_close(actual, expected)
    assert taken <= share * needed
    # Little more is dropped than must be.
    lacking = (1 - share) * needed * len(batches)
    assert 0 < torch.tpu.stats()["recomputed_bytes"] < 1.5 * lacking


def llama():
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 12}
    return hf.LlamaForCausalLM(
        hf.LlamaConfig(**sizes, num_attention_heads=2, attention_dropout=0.1, use_cache=False)
    )


def next_token_loss(model, tokens):
    return model(tokens, labels=tokens).loss


def with_autocast(model, tokens):
    with torch.autocast("tpu"):
        return next_token_loss(model, tokens)


@pytest.mark.parametrize(
    ("loss_of", "lengths"),
    [
        (next_token_loss, (64, 64, 64)),
        pytest.param(with_autocast, (64, 64), marks=slow),
        pytest.param(next_token_loss, (64, 57, 61, 50), marks=slow),
    ],
    ids=["plain", "autocast", "padded"],
)
def test_a_llama_with_dropout_trains_in_a_third_of_its_memory(loss_of, lengths):
    batches = [torch.randint(64, (16, length)) for length in lengths]
    assert_trains_in(1 / 3, llama(), loss_of, batches)


@slow
def test_a_compiled_llama_trains_in_half_its_memory():
    batches = torch.randint(64, (2, 16, 64))
    assert_trains_in(1 / 2, llama(), torch.compile(next_token_loss), batches)


def mean_square(model, x):
    return model(x).square().mean()


def test_batch_norm_counts_each_batch_once():
    def block():
        return [nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True)]

    model = nn.Sequential(*(layer for _ in range(16) for layer in block()))
    assert_trains_in(0.6, model, mean_square, torch.randn(2, 16, 4, 16, 16))


@slow
def test_a_resnet_trains_in_half_its_memory():
    model = torchvision.models.resnet50(num_classes=10)
    assert_trains_in(0.5, model, mean_square, torch.randn(2, 48, 3, 128, 128))


def test_it_works_beside_the_scripts_own_checkpoints():
    def loss_of(model, x):
        x = torch.utils.checkpoint.checkpoint(model[:8], x, use_reentrant=False)
        return mean_square(model[8:], x)

    layers = [
        nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Dropout(), nn.Linear(64, 16))
        for _ in range(40)
    ]
    assert_trains_in(0.6, nn.Sequential(*layers), loss_of, torch.randn(2, 512, 16))


TOO_LARGE = """
import torch
layers = [torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.GELU(), torch.nn.Linear(64, 16))
          for _ in range(24)]
model = torch.nn.Sequential(*layers).to("tpu")
for _ in range(3):
    model(torch.ones(4096, 16, device="tpu")).sum().backward()
    model[0][0].weight.grad.cpu()
"""


def test_one_line_says_what_was_done_and_a_variable_turns_it_off():
    result = run_script(TOO_LARGE, TORCH_TPU_MEMORY_LIMIT="32MiB")
    assert result.returncode == 0, result.stderr
    line = r"did not fit in 32 MiB, so \d+ MiB .* \d+% more work. TORCH_TPU_RECOMPUTE=0"
    assert len(re.findall(line, result.stderr)) == 1
    result = run_script(TOO_LARGE, TORCH_TPU_MEMORY_LIMIT="32MiB", TORCH_TPU_RECOMPUTE="0")
    assert "OutOfMemoryError" in result.stderr
    assert re.search(r"MiB in \d+ tensors, float32 \[4096 64\], made at <string>:7", result.stderr)


def test_a_tensor_that_fusion_never_stores_takes_no_memory():
    x = torch.arange(2048.0).to("tpu")
    with room_for(6 << 20):
        is_near = (x[:, None] - x).abs() < 1
        assert torch.equal(is_near.cpu(), torch.eye(2048, dtype=torch.bool))


@slow
def test_the_process_itself_takes_less_memory():
    script = TOO_LARGE.replace("4096", "65536")
    script += "import resource; print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)"
    free, limited = (
        int(run_script(script, TORCH_TPU_MEMORY_LIMIT=limit).stdout) for limit in ("4GiB", "400MiB")
    )
    assert free - limited > 300
