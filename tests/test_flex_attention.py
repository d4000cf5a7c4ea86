"""flex_attention, against attention that is spelt out in float64."""

import copy

import pytest
import torch
import transformers as hf
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    create_block_mask,
    flex_attention,
)
from torch.testing import assert_close

from torchtpu import _callees

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
AUX = AuxRequest(lse=True, max_scores=True)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def spelt_out(query, key, value, score_mod, mask_mod):
    key, value = (x.repeat_interleave(query.size(1) // x.size(1), 1) for x in (key, value))
    scores = query @ key.mT / query.size(3) ** 0.5
    at = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    scores = score_mod(scores, *at).masked_fill(~mask_mod(*at), -torch.inf)
    # The gradient of logsumexp is NaN in a row that is masked whole.
    is_empty = scores.isneginf().all(3)
    log_sums = scores.masked_fill(is_empty[..., None], 0).logsumexp(3)
    log_sums = log_sums.masked_fill(is_empty, -torch.inf)
    return torch._safe_softmax(scores, 3) @ value, log_sums, scores.amax(3)


def with_gradients(output, log_sums, tops, leaves):
    loss = output.sin().sum() + log_sums.clamp(min=-1e4).cos().sum()
    results = output, log_sums, tops, *torch.autograd.grad(loss, leaves)
    return [result.detach().cpu().float() for result in results]


def functions_of(slopes, bias, documents):
    def score_mod(score, b, h, row, column):
        return (score / 5).tanh() * 5 + slopes[h] * (column - row) / 64 + bias[column]

    def mask_mod(b, h, row, column):
        return (column < row) & (documents[b, row] == documents[b, column])

    return score_mod, mask_mod


@pytest.mark.parametrize(
    ("queries", "keys", "is_compiled"), [(37, 50, False), (1100, 1030, False), (1030, 1100, True)]
)
@pytest.mark.usefixtures("unpadded")
def test_values_and_the_gradients_of_captured_tensors(queries, keys, is_compiled):
    tensors = [
        torch.randn(2, 2, queries, 8),
        torch.randn(1, 1, keys, 8),
        torch.randn(1, 1, keys, 4),
    ]
    tensors += [torch.rand(2), torch.randn(keys)]
    documents = torch.arange(max(queries, keys)) // torch.tensor([[20], [300]])
    exact = [x.double().requires_grad_() for x in tensors]
    expected = spelt_out(*exact[:3], *functions_of(*exact[3:], documents))

    ours = [x.to("tpu").requires_grad_() for x in tensors]
    score_mod, mask_mod = functions_of(*ours[3:], documents.to("tpu"))
    mask = create_block_mask(mask_mod, 2, None, queries, keys, "tpu")
    attend = torch.compile(flex_attention) if is_compiled else flex_attention
    with torch.tpu.capture_programs() as programs:
        output, aux = attend(*ours[:3], score_mod, mask, enable_gqa=True, return_aux=AUX)
        actual = with_gradients(output, aux.lse, aux.max_scores, ours)
    # A slope's gradient sums a million terms.
    assert_close(actual, with_gradients(*expected, exact), rtol=1e-4, atol=1e-4)
    assert not [p for p in programs if f"{queries}x{keys}xf32" in p.stablehlo and queries > 1000]


@pytest.mark.parametrize("block_size", [64, 384])
def test_only_the_listed_blocks_count(block_size):
    """The mask has no mask_mod, and the hidden keys are NaN in tiles that must be skipped."""
    blocks = 1536 // block_size
    indices = (torch.arange(blocks) % (768 // block_size)).view(1, 1, -1, 1).int()
    mask = BlockMask.from_kv_blocks(
        torch.ones(1, 1, blocks, dtype=torch.int32),
        indices.repeat(1, 1, 1, blocks),
        BLOCK_SIZE=block_size,
    )
    query, key, value = torch.randn(3, 1, 1, 1536, 4)
    expected, *_ = spelt_out(
        *(query, key, value, lambda score, *_: score),
        lambda b, h, row, column: row % 768 // block_size == column // block_size,
    )
    value[:, :, 768:] = torch.nan
    actual = flex_attention(*(x.to("tpu") for x in (query, key, value)), block_mask=mask.to("tpu"))
    assert_close(actual.cpu(), expected)


@pytest.mark.usefixtures("first_sizes")
def test_near_copies_of_a_function_are_told_apart_and_new_data_compiles_nothing():
    x = torch.randn(1, 1, 9, 4)

    def check(score_mod_of, table):
        actual = flex_attention(*[x.to("tpu")] * 3, score_mod_of(table.to("tpu")))
        expected, *_ = spelt_out(x, x, x, score_mod_of(table), lambda b, *_: b >= 0)
        assert_close(actual.cpu(), expected)

    def by_column(table):
        return lambda score, b, h, row, column: score + table[column] * table[0]

    check(by_column, torch.randn(9))
    check(lambda t: lambda score, b, h, row, column: score * t[row] + t[0], torch.randn(9))
    for factor in (2, 3, 4):
        check(lambda t, n=factor: lambda score, b, h, row, column: score * n, torch.randn(9))
    torch.tpu.reset_stats()
    check(by_column, torch.randn(9))
    assert torch.tpu.stats()["compiles"] == 0


@pytest.mark.parametrize("length", [9, 1100])
def test_an_index_out_of_range_in_a_function_is_a_fault_in_the_data(length):
    x, table = torch.ones(1, 1, length, 4, device="tpu"), torch.ones(length - 1, device="tpu")
    output = flex_attention(x, x, x, lambda score, b, h, row, column: score + table[column])
    with pytest.raises(IndexError, match="out of"):
        output.cpu()


def test_transformers_takes_flex_attention():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    plain = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=32, num_hidden_layers=2, **sizes))
    flexible = copy.deepcopy(plain)
    flexible.set_attn_implementation("flex_attention")
    tokens, positions = torch.randint(32, (2, 12)), (torch.arange(12) % 7).expand(2, -1)
    results = []
    for model in (plain, flexible.to("tpu")):
        batch, restarts = tokens.to(model.device), positions.to(model.device)
        loss = model(batch, position_ids=restarts, labels=batch, use_cache=False).loss
        results.append((loss, torch.autograd.grad(loss, list(model.parameters()))))
    assert_close(results[1], results[0], check_device=False)


def test_a_function_is_known_by_all_of_its_graph_but_the_values_of_its_tensors():
    def digest(function=torch.add, number=1, inner=torch.sin, value=0.0):
        root, graph = torch.nn.Module(), torch.fx.Graph()
        root.inner, root.table = torch.fx.symbolic_trace(lambda x: inner(x)), torch.tensor(value)
        operands = graph.get_attr("inner"), graph.get_attr("table"), number
        graph.output(graph.create_node("call_function", function, operands, name="result"))
        found, constants = _callees.content_of(torch.fx.GraphModule(root, graph))
        assert constants == [value]
        return found

    assert digest() == digest(value=2.0)
    namesakes = [lambda *x: x[0], lambda *x: x[1]]
    others = [digest(number=1.0), digest(inner=torch.cos), *map(digest, namesakes)]
    assert len({digest(), *others}) == 5


@pytest.mark.usefixtures("unpadded")
def test_a_block_mask_takes_less_memory_than_a_dense_one():
    def block_counts(device):
        mask = create_block_mask(
            lambda b, h, q, k: (q >= k) & (q - k < 300), None, None, 3000, 3000, device
        )
        return mask.kv_num_blocks.tolist(), mask.full_kv_num_blocks.tolist()

    before = torch.tpu.memory_allocated()
    torch.tpu.reset_peak_memory_stats()
    assert block_counts("tpu") == block_counts("cpu")
    assert torch.tpu.max_memory_allocated() - before < 3000 * 3000 / 2
