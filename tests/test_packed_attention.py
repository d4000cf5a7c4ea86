"""Attention within documents: varlen_attn, jagged tensors and splash_sdpa."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from parity import assert_matches_cpu
from torch.nn.attention.varlen import AuxRequest, varlen_attn, varlen_attn_out
from torch.testing import assert_close


def offsets_of(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="tpu")


def one_by_one(query, key, value, queries, keys, window=(-1, -1)):
    """Return the output and the log sums, with each document attended to alone."""
    outputs, log_sums = [], []
    for q, k, v in zip(query.split(queries), key.split(keys), value.split(keys), strict=True):
        k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
        ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
        left, right = (torch.inf if size < 0 else size for size in window)
        scores = torch.einsum("qhd,khd->hqk", q, k) / q.size(2) ** 0.5
        scores = scores.masked_fill((ahead < -left) | (ahead > right), -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", torch._safe_softmax(scores, 2), v))
        log_sums.append(scores.logsumexp(2))
    return torch.cat(outputs), torch.cat(log_sums, 1)


def tokens(queries, keys):
    return [torch.randn(count, heads, 8) for count, heads in ((queries, 4), (keys, 2), (keys, 2))]


def with_gradients(output, log_sums, inputs):
    results = output, log_sums, *torch.autograd.grad(output.sin().sum(), inputs)
    return [result.detach().cpu().float() for result in results]


@pytest.mark.parametrize(
    ("queries", "keys", "window"),
    [
        ([3, 0, 9, 4], [5, 2, 6, 0], (-1, -1)),
        ([3, 0, 9, 4], [5, 2, 6, 0], (-1, 0)),
        ([700, 0, 1, 430], [700, 0, 1, 430], (-1, 0)),
        ([300, 811], [900, 270], (40, 7)),
    ],
)
def test_varlen_agrees_with_float64(queries, keys, window):
    inputs = tokens(sum(queries), sum(keys))
    exact = [x.double().requires_grad_() for x in inputs]
    ours = [x.to("tpu").requires_grad_() for x in inputs]
    results = varlen_attn(
        *(*ours, offsets_of(queries), offsets_of(keys), max(queries), max(keys)),
        window_size=window,
        enable_gqa=True,
        return_aux=AuxRequest(lse=True),
    )
    expected = one_by_one(*exact, queries, keys, window)
    assert_close(with_gradients(*results, ours), with_gradients(*expected, exact))


@pytest.mark.usefixtures("first_sizes")
def test_a_new_packing_compiles_and_reads_nothing():
    x = torch.randn(40, 2, 8)
    leaf = x.to("tpu").requires_grad_()
    for step, lengths in enumerate([[10, 10, 20], [1, 30, 9], [0, 40, 0], [17, 6, 17]]):
        if step == 1:
            torch.tpu.reset_stats()
        offsets = offsets_of(lengths)
        output = varlen_attn(leaf, leaf, leaf, offsets, offsets, max(lengths), max(lengths))
        torch.autograd.grad(output.sum(), leaf)
        assert_close(output.cpu(), one_by_one(x, x, x, lengths, lengths)[0])
    assert (torch.tpu.stats()["compiles"], torch.tpu.stats()["host_reads"]) == (0, 3)


@pytest.mark.parametrize("is_paged", [False, True])
def test_the_unused_part_of_a_cache_is_never_read(is_paged):
    query, key, value = tokens(5, 13)
    used, slots = [9, 4], torch.cat([torch.arange(9), torch.arange(12, 16)])
    caches = [torch.full((24, 2, 8), torch.nan).index_put([slots], x) for x in (key, value)]
    options = {"seqused_k": torch.tensor(used, dtype=torch.int32, device="tpu")}
    if is_paged:
        table = torch.randperm(6)
        caches = [x.view(6, 4, 2, 8)[table.argsort()] for x in caches]
        options["block_table"] = table.view(2, 3).int().to("tpu")
    out = torch.empty(5, 4, 8, device="tpu")
    varlen_attn_out(
        *(out, *(x.to("tpu") for x in (query, *caches))),
        *(offsets_of([3, 2]), None if is_paged else offsets_of([12, 12]), 3, 12),
        window_size=(-1, 0),
        enable_gqa=True,
        **options,
    )
    assert_close(out.cpu(), one_by_one(query, key, value, [3, 2], used, (-1, 0))[0])


@pytest.mark.parametrize(
    ("offsets", "cause"), [([0, 7, 5, 10], "order"), ([0, 5, 11], "range"), ([-1, 10], "range")]
)
def test_bad_offsets_are_a_fault_in_the_data(offsets, cause):
    x, offsets = torch.ones(10, 1, 8, device="tpu"), torch.tensor(offsets).int().to("tpu")
    output = varlen_attn(x, x, x, offsets, offsets, 10, 10)
    with pytest.raises(RuntimeError, match=f"cum_seq_q (is|are) out of {cause}"):
        output.cpu()


def test_jagged_tensors_read_nothing_on_the_host():
    def attended(values, offsets):
        x = torch.nested.nested_tensor_from_jagged(values, offsets).transpose(1, 2)
        return (F.scaled_dot_product_attention(x, x, x) + x).transpose(1, 2).values()

    values, offsets = torch.randn(10, 2, 6), torch.tensor([0, 3, 8, 10])
    attended(values.to("tpu"), offsets.to("tpu"))
    assert torch.tpu.stats()["host_reads"] == 0
    assert_matches_cpu(attended, values, offsets, gradients=True)


@pytest.mark.parametrize("window", [None, 3])
def test_splash_sdpa_is_causal(window):
    def attended(query, key, value):
        if not query.is_cpu:
            return torch.tpu.ops.splash_sdpa(query, key, value, local_window_size=window)
        mask = torch.ones(9, 9, dtype=torch.bool).tril().triu(-(window or 9))
        return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)

    inputs = [torch.randn(2, heads, 9, 8) for heads in (4, 2, 2)]
    assert_matches_cpu(attended, *inputs, gradients=True)
