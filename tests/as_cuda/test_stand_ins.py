"""The packages that stand in for FlashAttention, xformers and PyTorch/XLA."""

import itertools

import flash_attn
import pytest
import torch
import xformers.ops as xops
from flash_attn.bert_padding import pad_input, unpad_input
from torch.testing import assert_close
from xformers.ops.fmha import attn_bias


def defined(q, k, v, causal=False, window_size=(-1, -1), softcap=0, alibi_slopes=None):
    """Attend within one document of [length, heads, width], as FlashAttention documents it."""
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * q.size(2) ** -0.5
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    ahead = torch.arange(len(k)) - torch.arange(len(q))[:, None] - (len(k) - len(q))
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * ahead.abs()
    left, right = (size if size >= 0 else 1000 for size in window_size)
    scores = scores.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -torch.inf)
    return torch.einsum("hqk,khd->qhd", torch._safe_softmax(scores, -1), v)


def offsets(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cuda")


def on_cuda(options):
    return {k: v.cuda() if torch.is_tensor(v) else v for k, v in options.items()}


def with_gradients(function, inputs, device):
    inputs = [x.to(device, copy=True).requires_grad_() for x in inputs]
    output = function(*inputs)
    return [x.cpu() for x in (output, *torch.autograd.grad(output.sin().sum(), inputs))]


OPTIONS = [
    {},
    {"causal": True},
    {"window_size": (2, 1)},
    {"causal": True, "softcap": 0.5, "alibi_slopes": torch.tensor([0.1, 0.2, 0.3, 0.4])},
]


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("keys", [5, 7])
def test_flash_attention_on_a_batch(options, keys):
    inputs = torch.randn(2, 5, 4, 8), torch.randn(2, keys, 2, 2, 8)

    def expected(q, kv):
        return torch.stack(
            [defined(a, *b.unbind(1), **options) for a, b in zip(q, kv, strict=True)]
        )

    def actual(q, kv):
        return flash_attn.flash_attn_kvpacked_func(q, kv, **on_cuda(options))

    assert_close(with_gradients(actual, inputs, "cuda"), with_gradients(expected, inputs, "cpu"))


@pytest.mark.parametrize("options", OPTIONS[1::2])
def test_flash_attention_on_documents(options):
    inputs, queries, keys = (torch.randn(9, 4, 8), torch.randn(10, 2, 2, 8)), [3, 6], [6, 4]

    def expected(q, kv):
        documents = zip(q.split(queries), kv.split(keys), strict=True)
        return torch.cat([defined(a, *b.unbind(1), **options) for a, b in documents])

    def actual(q, kv):
        packing = offsets(queries), offsets(keys), 6, 6
        return flash_attn.flash_attn_varlen_kvpacked_func(q, kv, *packing, **on_cuda(options))

    assert_close(with_gradients(actual, inputs, "cuda"), with_gradients(expected, inputs, "cpu"))


def test_a_padded_batch_is_packed_and_padded_again():
    qkv, mask = torch.randn(2, 4, 3, 2, 8), torch.tensor([[1, 1, 0, 0], [1, 1, 1, 1]])
    packed, places, ends, longest, _ = unpad_input(qkv.cuda(), mask.cuda())
    output = flash_attn.flash_attn_varlen_qkvpacked_func(packed, ends, longest)
    output = pad_input(output, places, 2, 4).cpu()
    assert_close(output[0, :2], defined(*qkv[0, :2].unbind(1)))
    assert_close(output[1:], flash_attn.flash_attn_qkvpacked_func(qkv[1:].cuda()).cpu())
    assert not output[0, 2:].any()


def test_dropout_with_alibi_keeps_the_mean():
    q, slopes = torch.randn(1, 6, 4, 8), OPTIONS[-1]["alibi_slopes"]
    many = q.cuda().expand(4000, -1, -1, -1)
    output = flash_attn.flash_attn_func(many, many, many, 0.25, alibi_slopes=slopes.cuda()).cpu()
    assert not torch.equal(output[0], output[1])
    assert_close(output.mean(0), defined(*q[[0] * 3], alibi_slopes=slopes), atol=0.1, rtol=0)


def rotated(x, angles, first):
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * (1j * angles[first : first + len(x), None]).exp()).flatten(-2)


@pytest.mark.parametrize("table", [None, [[3, 0], [1, 2]]])
def test_a_cache_takes_new_keys_in_place(table):
    (q, k, v), held, angles = (
        torch.randn(3, 2, 2, 2, 8),
        torch.randn(2, 2, 8, 2, 8),
        torch.rand(8, 4),
    )
    caches, lengths = held.cuda(), [3, 5]
    if table:
        table = torch.tensor(table, dtype=torch.int32).cuda()
        caches = caches.view(2, 4, 4, 2, 8)[:, table.flatten().argsort()]
    output = flash_attn.flash_attn_with_kvcache(
        *(q.cuda(), *caches, k.cuda(), v.cuda(), angles.cos().cuda(), angles.sin().cuda()),
        cache_seqlens=torch.tensor(lengths, dtype=torch.int32).cuda(),
        block_table=table,
        causal=True,
    )
    for row, length in enumerate(lengths):
        held[:, row, length : length + 2] = torch.stack([rotated(k[row], angles, length), v[row]])
        expected = defined(rotated(q[row], angles, length), *held[:, row, : length + 2], True)
        assert_close(output[row].cpu(), expected)
    assert_close((caches if table is None else caches[:, table].flatten(2, 3)).cpu(), held)


def test_memory_efficient_attention_with_each_kind_of_bias():
    (q, k, v), bias = torch.randn(3, 1, 6, 2, 8), torch.randn(1, 2, 6, 6)
    is_same_document = torch.block_diag(torch.ones(2, 2), torch.ones(4, 4))
    is_earlier, documents = (
        torch.ones(6, 6).tril(),
        attn_bias.BlockDiagonalMask.from_seqlens([2, 4]),
    )
    uneven = attn_bias.BlockDiagonalMask.from_seqlens([2, 4], [3, 3]).make_causal()
    for given, added in [
        (None, 0),
        (bias.cuda(), bias),
        (xops.LowerTriangularMask(), is_earlier.log()),
        (xops.LowerTriangularMask().add_bias(bias.cuda()), is_earlier.log() + bias),
        (documents, is_same_document.log()),
        (documents.make_causal(), (is_same_document * is_earlier).log()),
        (uneven, torch.block_diag(torch.ones(2, 3).tril(), torch.ones(4, 3).tril()).log()),
    ]:
        weights = (torch.einsum("bqhd,bkhd->bhqk", q, k) * 0.3 + added).softmax(-1)
        actual = xops.memory_efficient_attention(q.cuda(), k.cuda(), v.cuda(), given, scale=0.3)
        assert_close(actual.cpu(), torch.einsum("bhqk,bkhd->bqhd", weights, v))
    one_head = [x[:, :, 0].cuda() for x in (q, k, v)]
    assert_close(
        xops.memory_efficient_attention(*one_head).cpu()[0], defined(q[0], k[0], v[0])[:, 0]
    )
    tensors = [torch.randn(2, 3, 4), torch.randn(1, 5, 4)]
    mask, joined = attn_bias.BlockDiagonalMask.from_tensor_list(tensors)
    assert_close(mask.split(joined), tensors)


def test_libraries_take_the_device_and_are_not_misled_by_torch_xla():
    import accelerate
    import lightning
    import torch_xla.distributed.spmd as xs
    import transformers
    from diffusers.utils import is_torch_xla_available

    assert not transformers.utils.is_torch_xla_available()
    assert not accelerate.utils.is_torch_xla_available()
    assert not is_torch_xla_available()
    accelerator, dtypes = accelerate.Accelerator(mixed_precision="fp16"), []
    model = accelerator.prepare(torch.nn.Sequential(torch.nn.Linear(1, 1)))
    model[0].register_forward_hook(lambda _module, _inputs, output: dtypes.append(output.dtype))
    assert model(torch.ones(1, device=accelerator.device)).is_tpu
    assert (dtypes, accelerator.scaler.is_enabled()) == ([torch.float16], True)
    for name in ("auto", "gpu", "cuda"):
        assert lightning.Fabric(accelerator=name, devices=1).device.type == "tpu"
        trainer = lightning.Trainer(accelerator=name, devices=1, logger=False)
        assert trainer.strategy.root_device.type == "tpu"
    with pytest.raises(NotImplementedError, match="DTensor"):
        xs.mark_sharding(torch.ones(2, device="xla"), xs.Mesh([0], (1,), ("data",)), ("data",))


def test_no_kernel_is_fetched_from_the_hub(tmp_path):
    from transformers import AutoModel, LlamaConfig

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    AutoModel.from_config(LlamaConfig(num_hidden_layers=1, **sizes)).save_pretrained(tmp_path)
    model = AutoModel.from_pretrained(tmp_path, device_map="cuda")
    assert (model.device.type, model.use_kernels) == ("tpu", False)
    with pytest.raises(NotImplementedError, match="kernel some/attention needs a GPU"):
        pytest.importorskip("kernels").get_kernel("some/attention")
