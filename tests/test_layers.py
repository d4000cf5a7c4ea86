"""Layers and corner cases that OpInfo's samples do not reach."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from parity import assert_matches_cpu, assert_raises_as_cpu
from torch import nn
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def on_either_device(module):
    return lambda x, *args, **kwargs: copy.deepcopy(module).to(x.device)(x, *args, **kwargs)


def assert_trains_as_on_cpu(module, *inputs):
    def outputs_and_gradients(*inputs):
        moved = copy.deepcopy(module).to(inputs[0].device)
        outputs = tree_leaves(moved(*inputs))
        sum(output.sin().sum() for output in outputs).backward()
        return outputs, [parameter.grad for parameter in moved.parameters()]

    assert_matches_cpu(outputs_and_gradients, *inputs, **CLOSE)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.LSTMCell, nn.GRUCell])
def test_recurrent_layers_train(layer, bias):
    if issubclass(layer, nn.RNNBase):
        assert_trains_as_on_cpu(layer(3, 4, bias=bias, bidirectional=bias), torch.randn(3, 2, 3))
    else:
        assert_trains_as_on_cpu(layer(3, 4, bias=bias), torch.randn(2, 3))


@pytest.mark.parametrize("dim", [0, 1])
def test_weight_norm_trains(dim):
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(3, 4), dim=dim)
    assert_trains_as_on_cpu(layer, torch.randn(2, 3))


BAGS = torch.tensor([1, 2, 1, 2, 5, 0]), torch.tensor([0, 3, 3, 4, 6])


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_may_be_empty_or_all_padding(mode):
    assert_trains_as_on_cpu(nn.EmbeddingBag(6, 3, mode=mode, padding_idx=2), *BAGS)


@pytest.mark.parametrize("mode", [0, 1])
def test_bags_save_what_a_sparse_gradient_needs(mode):
    def gradient(table, indices, offsets):
        bags, bag_of, sizes, _ = aten._embedding_bag(
            table, indices, offsets, False, mode, True, None, False, 2
        )
        return aten._embedding_bag_sparse_backward(
            bags, indices, offsets, bag_of, sizes, len(table), False, mode, None, 2
        ).to_dense()

    assert_matches_cpu(gradient, torch.randn(6, 3), *BAGS)


@pytest.mark.parametrize("norm_first", [True, False])
@torch.no_grad()
def test_encoder_layer_infers(norm_first):
    activation = "gelu" if norm_first else "relu"
    layer = nn.TransformerEncoderLayer(
        8, 2, 16, activation=activation, batch_first=True, norm_first=norm_first
    )
    run = on_either_device(layer.eval())
    padding = torch.arange(4) >= torch.tensor([[4], [2]])
    causal = torch.ones(4, 4, dtype=torch.bool).triu(1)
    for masks in [(), (causal,), (None, padding), (causal, padding)]:
        assert_matches_cpu(run, torch.randn(2, 4, 8), *masks, **CLOSE)


@pytest.mark.parametrize("options", [{}, {"average_attn_weights": False}, {"need_weights": False}])
@torch.no_grad()
def test_multi_head_attention_infers(options):
    run = on_either_device(nn.MultiheadAttention(8, 2, batch_first=True).eval())
    assert_matches_cpu(lambda x: run(x, x, x, **options), torch.randn(2, 4, 8), **CLOSE)


def test_grouped_heads_share_keys_and_a_mask_gets_its_gradient():
    inputs = [torch.randn(2, heads, 3, 4) for heads in (4, 2, 2)]
    attend = partial(F.scaled_dot_product_attention, enable_gqa=True)
    assert_matches_cpu(attend, *inputs, torch.randn(3, 3), gradients=True, **CLOSE)


def test_batch_norm_forms():
    def forms(x, weight, bias, mean, variance):
        frozen = aten._batch_norm_no_update(x, weight, bias, mean, variance, 0.1, 1e-5)
        return frozen, torch.batch_norm_update_stats(x, mean, variance, 0.3)

    assert_matches_cpu(forms, torch.randn(4, 3, 2), *torch.rand(4, 3).unbind(), **CLOSE)


@pytest.mark.parametrize("mode", ["bicubic", "lanczos"])
def test_antialiased_filters(mode):
    resize = partial(F.interpolate, size=(4, 11), mode=mode, antialias=True)
    assert_matches_cpu(resize, torch.randn(1, 2, 13, 7), gradients=True, **CLOSE)


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_bytes_resize_exactly(mode, antialias):
    resize = partial(F.interpolate, size=(5, 16), mode=mode, antialias=antialias)
    assert_matches_cpu(resize, torch.randint(256, (1, 3, 13, 7), dtype=torch.uint8))


def test_resizing_keeps_nan_local():
    x = torch.randn(1, 1, 7, 7)
    x[0, 0, 3, 3] = torch.nan
    assert_matches_cpu(partial(F.interpolate, size=10, mode="bilinear"), x, **CLOSE)
    assert_matches_cpu(partial(F.adaptive_avg_pool2d, output_size=5), x, **CLOSE)
    assert_matches_cpu(partial(F.adaptive_max_pool2d, output_size=5, return_indices=True), x)


@pytest.mark.parametrize("convolve", [F.conv2d, F.conv_transpose2d])
def test_integer_convolutions_keep_64_bits(convolve):
    x, weight = torch.randint(2**40, (2, 4, 6, 5)), torch.randint(-9, 9, (4, 2, 2, 3))
    assert_matches_cpu(partial(convolve, stride=2, padding=1, groups=2), x, weight)


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_ctc_with_ragged_empty_and_impossible_targets(zero_infinity):
    targets, frames, labels = torch.tensor([1, 1, 2, 3, 3, 2]), [6, 4, 2, 0, 3], [3, 0, 2, 0, 1]

    def losses(scores, targets):
        lengths = [torch.tensor(counts, device=scores.device) for counts in (frames, labels)]
        return (
            aten._ctc_loss(scores, targets, frames, labels, 0, zero_infinity)[0],
            aten._ctc_loss(scores, targets, *lengths, 0, zero_infinity)[0],
        )

    scores = torch.randn(6, 5, 4).log_softmax(2)
    assert_matches_cpu(losses, scores, targets, gradients=True, **CLOSE)


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="this torch has no such loss")
def test_a_chunked_loss_in_bfloat16_sums_in_float32():
    # The loss of a confident answer is lost if its softmax is rounded to bfloat16.
    x, weight = torch.tensor([[8.0, 0.0]] * 2).bfloat16(), torch.eye(2).bfloat16()
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=1)
    loss = partial(F.linear_cross_entropy, reduction="none", options=options)
    assert_matches_cpu(loss, x, weight, torch.tensor([0, 1]))


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (F.embedding_bag, (torch.tensor([[0, 3]]), torch.ones(3, 2))),
        (F.binary_cross_entropy, (torch.tensor([1.5]), torch.ones(1))),
        (F.multi_margin_loss, (torch.ones(1, 3), torch.tensor([3]))),
        (F.multilabel_margin_loss, (torch.ones(2), torch.tensor([2, 0]))),
        (partial(F.max_unpool1d, kernel_size=2), (torch.ones(1, 1), torch.tensor([[2]]))),
    ],
)
def test_values_out_of_range_raise(function, inputs):
    assert_raises_as_cpu(lambda *args: function(*args).cpu(), *inputs)
