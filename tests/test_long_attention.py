"""Attention over sequences that are long enough to be taken in blocks."""

import pytest
import torch
import torch.nn.functional as F


def results_of(device, dtype, query, key, value, mask=None, **options):
    leaves = [x.to(device, dtype).requires_grad_() for x in (query, key, value)]
    if mask is not None and mask.is_floating_point():
        leaves.append(mask := mask.to(device, dtype).requires_grad_())
    elif mask is not None:
        mask = mask.to(device)
    output = F.scaled_dot_product_attention(*leaves[:3], mask, enable_gqa=True, **options)
    gradient = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    results = output, *torch.autograd.grad(output, leaves, gradient.to(output))
    return [result.detach().cpu().float() for result in results]


def inputs_of(queries, keys):
    return torch.randn(1, 4, queries, 8), torch.randn(1, 2, keys, 8), torch.randn(1, 2, keys, 6)


def assert_matches_float64(*inputs, **options):
    actual = results_of("tpu", torch.float32, *inputs, **options)
    torch.testing.assert_close(actual, results_of("cpu", torch.float64, *inputs, **options))


@pytest.fixture(autouse=True)
def exact_sizes():
    with torch.tpu.padding(torch.tpu.Padding.OFF):
        yield


@pytest.mark.parametrize(("queries", "keys"), [(1100, 1300), (1537, 700), (300, 3600)])
def test_causal_attention_of_unequal_lengths(queries, keys):
    assert_matches_float64(*inputs_of(queries, keys), is_causal=True)


def test_a_mask_that_hides_whole_tiles_and_whole_rows():
    distance = torch.arange(1300)[:, None] - torch.arange(1100)
    assert_matches_float64(*inputs_of(1300, 1100), (distance >= 100) & (distance < 150))


@pytest.mark.parametrize("sizes", [(4, 1100, 1030), (1, 1, 1, 1030)])
def test_a_bias_gets_its_gradient(sizes):
    assert_matches_float64(*inputs_of(1100, 1030), torch.randn(sizes))


def test_a_hidden_tile_is_not_visited():
    query, key, value = (x.to("tpu") for x in inputs_of(1024, 1536))
    value[:, :, 1024:] = torch.nan
    mask = (torch.arange(1536, device="tpu") < 1000)[None]
    assert F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True).isfinite().all()


def test_dropout_draws_the_same_mask_in_both_passes():
    """With the identity for values and for the gradient, both results are the dropped weights."""
    query, key = torch.randn(2, 1, 1, 1100, 4, device="tpu")
    identity = torch.eye(1100, device="tpu")[None, None].requires_grad_()
    dropped = F.scaled_dot_product_attention(query, key, identity, dropout_p=0.25)
    (transposed,) = torch.autograd.grad(dropped, identity, identity)
    dropped, weights = dropped.detach().cpu(), (query @ key.mT / 2).softmax(-1).cpu()
    torch.testing.assert_close(transposed.cpu().mT, dropped)
    torch.testing.assert_close(dropped, weights * (dropped > 0) / 0.75)
    kept = dropped[0, 0] > 0
    assert abs(kept.float().mean() - 0.75) < 0.01
    assert not torch.equal(kept[:512, :512], kept[512:1024, 512:1024])


def test_a_backward_pass_that_is_to_be_differentiated_draws_that_mask_too():
    inputs = [x.to("tpu").requires_grad_() for x in inputs_of(1030, 1100)]
    output = F.scaled_dot_product_attention(*inputs, dropout_p=0.5, enable_gqa=True)
    plain, differentiable = (
        torch.autograd.grad(output.sum(), inputs, retain_graph=True, create_graph=creates)
        for creates in (False, True)
    )
    torch.testing.assert_close(differentiable, plain)


def test_padding_is_never_read():
    with torch.tpu.padding(torch.tpu.Padding.FORCE), torch.tpu.capture_programs() as programs:
        assert_matches_float64(*inputs_of(1050, 1111), is_causal=True)
    padded = {rule for program in programs for rule in program.padded_rules}
    assert sum("attention" in rule for rule in padded) == 2


@pytest.mark.usefixtures("first_sizes")
def test_memory_grows_with_the_length_alone():
    def peak_at(length):
        torch.tpu.reset_peak_memory_stats()
        before = torch.tpu.memory_allocated()
        results_of("tpu", torch.bfloat16, *inputs_of(length, length), is_causal=True)
        return torch.tpu.max_memory_allocated() - before

    assert peak_at(4096) <= 2 * peak_at(2048)
