"""A NaN or an infinity stays within its document in attention, and its group in a convolution."""

import itertools
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from parity import run_python
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
POISONS = (torch.nan, torch.inf, -torch.inf)


def one_by_one(lengths, query, key, value):
    """The tensors of every form of attention here are [tokens, heads, width]."""
    parts = zip(*(x.transpose(0, 1).split(lengths, 1) for x in (query, key, value)), strict=True)
    return torch.cat([(q @ k.mT / 8**0.5).softmax(2) @ v for q, k, v in parts], 1).transpose(0, 1)


def offsets_of(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32).to("tpu")


def packed(lengths):
    offsets = offsets_of(lengths)
    return lambda *inputs: varlen_attn(*inputs, offsets, offsets, max(lengths), max(lengths))


def jagged(lengths):
    offsets = offsets_of(lengths).long()

    def attend(*inputs):
        nested = [torch.nested.nested_tensor_from_jagged(x, offsets) for x in inputs]
        output = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in nested))
        return output.transpose(1, 2).values()

    return attend


def documents_of(lengths):
    return torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).to("tpu")


def flex(**options):
    def attend(*inputs):
        heads_first = (x.transpose(0, 1)[None] for x in inputs)
        return flex_attention(*heads_first, **options)[0].transpose(0, 1)

    return attend


def flex_with_mask(lengths):
    ids, size = documents_of(lengths), sum(lengths)
    mask = create_block_mask(lambda b, h, i, j: ids[i] == ids[j], None, None, size, size, "tpu")
    return flex(block_mask=mask)


def flex_with_bias(lengths):
    ids = documents_of(lengths)
    return flex(score_mod=lambda s, b, h, i, j: s + torch.where(ids[i] == ids[j], 0, -torch.inf))


def with_gradients(attend, *tensors):
    *inputs, incoming = tensors
    leaves = [x.detach().requires_grad_() for x in inputs]
    output = attend(*leaves)
    return [x.detach().cpu() for x in (output, *torch.autograd.grad(output, leaves, incoming))]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("form", "lengths"),
    [
        (packed, [4, 3, 5]),
        slow(packed, [300, 250, 480]),
        (jagged, [4, 3, 5]),
        (flex_with_mask, [4, 3, 5]),
        slow(flex_with_bias, [4, 3, 5]),
        slow(flex_with_mask, [300, 250, 480]),
        slow(flex_with_bias, [300, 250, 480]),
    ],
)
def test_attention_spreads_a_bad_number_as_each_document_alone_would(form, lengths):
    attend = form(lengths)
    for place, poison in itertools.product(range(4), POISONS):
        tensors = [torch.randn(sum(lengths), 2, 8) for _ in range(4)]
        tensors[place][lengths[0] + 1, 1, 2] = poison
        expected = with_gradients(lambda *inputs: one_by_one(lengths, *inputs), *tensors)
        actual = with_gradients(attend, *(x.to("tpu") for x in tensors))
        assert_close(actual[0], expected[0], equal_nan=True)
        # Which of the two a spoilt gradient is depends on the order of its sums.
        as_nan = [[x.where(x.isfinite(), torch.nan) for x in each] for each in (actual, expected)]
        assert_close(*as_nan, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_scores_that_overflow_spoil_no_other_document_of_a_padded_batch(dtype):
    offsets = offsets_of([4, 3, 5])
    tensors = [torch.randn(12, heads, 8).to("tpu", dtype) for heads in (4, 2, 2, 4)]

    def others():
        def attend(*inputs):
            return varlen_attn(*inputs, offsets, offsets, 5, 5, window_size=(2, 0), enable_gqa=True)

        with torch.tpu.padding(torch.tpu.Padding.FORCE):
            return [torch.cat([x[:4], x[7:]]) for x in with_gradients(attend, *tensors)]

    expected = others()
    for x in tensors:
        x[5] = torch.finfo(dtype).max
    assert_close(others(), expected)


@pytest.mark.slow
def test_a_bad_document_leaves_the_gradients_of_the_others_biases_alone():
    ids, bias = documents_of([4, 3, 5]), torch.randn(12, device="tpu", requires_grad=True)
    mask = create_block_mask(lambda b, h, i, j: ids[i] == ids[j], None, None, 12, 12, "tpu")
    attend = flex(score_mod=lambda s, b, h, i, j: s.tanh() * bias[j], block_mask=mask)
    inputs = torch.randn(3, 12, 2, 8, device="tpu")
    (expected,) = torch.autograd.grad(attend(*inputs).sum(), bias)
    inputs[:, 5] = expected[4:7] = torch.nan
    assert_close(torch.autograd.grad(attend(*inputs).sum(), bias)[0], expected, equal_nan=True)


def spoilt_in_convolution(dtype, channels, is_transposed):
    """Return where each result is NaN, on the device and in float64, for a NaN in each operand."""
    groups, (ins, outs) = 3, channels
    convolve = F.conv_transpose1d if is_transposed else F.conv1d
    x = torch.ones(2, groups * ins, 6)
    weight = torch.ones((groups * ins, outs, 3) if is_transposed else (groups * outs, ins, 3))

    def spoilt(*tensors):
        results = with_gradients(lambda *inputs: convolve(*inputs, groups=groups), *tensors)
        return [result.isnan() for result in results]

    pairs = []
    for place in (0, 2):
        tensors = [x.clone(), weight, convolve(x, weight, groups=groups)]
        tensors[place][1, tensors[place].size(1) // groups, 2] = torch.nan
        ours, exact = (
            [t.to(*where) for t in tensors] for where in (("tpu", dtype), [torch.double])
        )
        pairs.append((spoilt(*ours), spoilt(*exact)))
    return zip(*pairs, strict=True)


@pytest.mark.parametrize(
    ("dtype", "channels", "is_transposed"),
    [
        (torch.bfloat16, (5, 3), False),
        (torch.bfloat16, (1, 3), True),
        (torch.float16, (5, 3), True),
        (torch.float32, (5, 3), False),
        (torch.float64, (1, 2), False),
        (torch.float64, (2, 1), True),
    ],
)
def test_a_nan_in_a_convolution_reaches_only_what_depends_on_it(dtype, channels, is_transposed):
    assert_close(*spoilt_in_convolution(dtype, channels, is_transposed))


@pytest.mark.slow
def test_portable_kernels_keep_a_nan_in_its_group():
    script = """if True:
        import torch, test_isolation as tests
        for dtype in (torch.float32, torch.bfloat16):
            torch.testing.assert_close(*tests.spoilt_in_convolution(dtype, (2, 3), False))
    """
    result = run_python("-c", script, cwd=Path(__file__).parent, TORCH_TPU_KERNELS="portable")
    assert result.returncode == 0, result.stderr
