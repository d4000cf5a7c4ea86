"""Attention through a table of pages, by its body, the CPU's kernel and JAX's."""

import itertools
import os

import pytest
import torch
from parity import run_python
from torch.testing import assert_close

from torchtpu import _runtime

ops = torch.tpu.ops
# Each step gives the new tokens of three sequences: prompts, a chunk beside decoding, and decoding.
STEPS = [(70, 0, 3), (5, 40, 1), (1, 1, 1), (0, 1, 0)]
SLOTS, TOKENS = 16, 80


def defined(query, key, value, window=None, soft_cap=None):
    key, value = (x.double().repeat_interleave(query.size(1) // x.size(1), 1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.double(), key) * query.size(2) ** -0.5
    scores = soft_cap * (scores / soft_cap).tanh() if soft_cap else scores
    behind = torch.arange(len(key) - len(query), len(key))[:, None] - torch.arange(len(key))
    scores = scores.masked_fill((behind < 0) | (behind >= (window or len(key))), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)


def as_stored(x, dtype, scale):
    if dtype.itemsize > 1:
        return x.to(dtype)
    x = (x / scale).round().clamp(-128, 127) if dtype == torch.int8 else x / scale
    return x.to(dtype).float() * scale


def serve(dtype=torch.float32, heads=(6, 2), width=72, spoil=None, **options):
    """Yield the output and the right one, for each sequence in each step."""
    pages = ops.empty_pages(24, SLOTS, heads[1], width, dtype)
    # Every page starts stale.
    pages.copy_(torch.full(pages.shape, 99 if dtype == torch.int8 else torch.nan).to(dtype))
    table = torch.randperm(24)[:20].view(4, 5).int().tpu()
    held = [torch.empty(2, 0, heads[1], width) for _ in range(4)]
    scales = {"key_scale": 1 / 32, "value_scale": 1 / 16}
    for counts in STEPS:
        offsets = [0, *itertools.accumulate([*counts, 0])]
        spans = list(itertools.starmap(slice, itertools.pairwise(offsets)))
        query, new = torch.randn(TOKENS, heads[0], width), torch.randn(2, TOKENS, heads[1], width)
        if spoil is not None:
            new[:, spans[spoil]] = torch.nan
        kept = torch.stack(
            [as_stored(*each) for each in zip(new, [dtype] * 2, scales.values(), strict=True)]
        )
        held = [torch.cat([old, kept[:, span]], 1) for old, span in zip(held, spans, strict=True)]
        lengths = [each.size(1) for each in held]
        numbers = (torch.tensor(each, dtype=torch.int32).tpu() for each in (lengths, offsets))
        output = ops.paged_attention(
            query.tpu(), *new.tpu(), pages, table, *numbers, **scales, **options
        ).cpu()
        assert not output[offsets[-1] :].any()
        for index, span in enumerate(spans):
            yield index, output[span], defined(query[span], *held[index], **options).float()


@pytest.fixture(autouse=True)
def pages_as_for_a_tpu_if_jax_is_to_take_them(monkeypatch):
    if os.environ.get("TORCH_TPU_KERNELS") == "pallas":
        monkeypatch.setattr(_runtime.aim, "topology", "v6e:1x1")


@pytest.mark.parametrize("options", [{}, {"window": 20, "soft_cap": 1.5}])
def test_prompts_chunks_and_decoding_get_plain_attentions_values(options):
    for _, actual, expected in serve(**options):
        assert_close(actual, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.int8])
def test_a_cache_in_fewer_bits(dtype):
    # A TPU's kernel takes the query in bfloat16.
    close = {"atol": 0.03, "rtol": 0} if os.environ.get("TORCH_TPU_KERNELS") == "pallas" else {}
    for _, actual, expected in serve(dtype, (3, 3), 8):
        assert_close(actual, expected, **close)


def test_a_nan_in_one_sequence_reaches_no_other():
    for index, actual, expected in serve(spoil=1):
        assert_close(actual, expected, equal_nan=index == 1)


@pytest.mark.parametrize("kernels", ["portable", pytest.param("pallas", marks=pytest.mark.slow)])
def test_the_other_kernels_pass_the_same_tests(kernels):
    chosen = "prompts_chunks or fewer_bits or nan_in_one"
    result = run_python("-m", "pytest", "-q", __file__, "-k", chosen, TORCH_TPU_KERNELS=kernels)
    assert result.returncode == 0, result.stdout


def decoding(pages, table):
    query, key = (torch.ones(8, n, 128, dtype=torch.bfloat16).tpu() for n in (8, 2))
    numbers = [torch.tensor(each).int().tpu() for each in (table, [3, 20], [0, 1, 2])]
    return lambda: ops.paged_attention(query, key, key, pages, *numbers)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.usefixtures("unpadded")
def test_no_step_copies_the_cache(dtype):
    pages = ops.empty_pages(512, SLOTS, 2, 128, dtype)
    step = decoding(pages, [[0, 1], [2, 3]])
    with torch.tpu.graph(graph := torch.tpu.TPUGraph()):
        step()
    torch.tpu.reset_peak_memory_stats()
    step().cpu()
    graph.replay()
    assert torch.tpu.max_memory_allocated() - torch.tpu.memory_allocated() < pages.nbytes / 8


@pytest.mark.usefixtures("unpadded")
def test_a_tpu_gets_the_pallas_kernel_and_donates_the_cache():
    step = decoding(ops.empty_pages(64, SLOTS, 2, 128, torch.bfloat16), [[0, 1], [2, 3]])
    torch.tpu.synchronize()
    with torch.tpu.capture_programs() as programs:
        _output = step()
    (program,) = programs
    text = program.stablehlo_for("v6e")
    assert "ragged_paged_attention_kernel" in text
    assert "tensor<64x16x4x128xbf16> {tf.aliasing_output" in text
    assert program.check_for("v6e") == []


def test_bad_arguments_are_named_and_leave_the_cache_as_it_was():
    pages = ops.empty_pages(4, SLOTS, 2, 128, torch.float32)
    with pytest.raises(IndexError, match="page that is out of range"):
        decoding(pages, [[0, 1], [2, 4]])().cpu()
    with pytest.raises(RuntimeError, match="has room for"):
        decoding(pages, [[0], [2]])().cpu()
    with pytest.raises(ValueError, match="a length for each sequence"):
        decoding(pages, [[0, 1]])()
    with pytest.raises(ValueError, match="do not fit"):
        decoding(pages[..., :64], [[0, 1], [2, 3]])()
    assert not pages.any()
