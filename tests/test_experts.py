"""grouped_mm, and the mixtures of experts that are built on it."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch.testing import assert_close

# Some groups are empty, one spans several tiles, and the last rows belong to none.
ENDS = [0, 3, 3, 50, 51, 66, 66]
ROWS = 70


def group_by_group(x, y):
    parts = [slice(*pair) for pair in zip([0, *ENDS], ENDS, strict=False)]
    if x.dim() == y.dim() == 2:
        return torch.stack([x[:, part] @ y[part] for part in parts])
    if x.dim() == 3:
        return group_by_group(y.T, x.mT).T
    rows = torch.cat([x[part] @ matrix for part, matrix in zip(parts, y, strict=True)])
    return F.pad(rows, (0, 0, 0, ROWS - len(rows)))


def grouped(x, y):
    return F.grouped_mm(x, y, offs=torch.tensor(ENDS, dtype=torch.int32, device=x.device))


def results_of(multiply, device, dtype, *operands):
    leaves = [x.to(device, dtype).requires_grad_() for x in operands]
    output = multiply(*leaves)
    weights = torch.arange(output.numel()).view(output.shape) % 5 - 2
    results = output, *torch.autograd.grad(output, leaves, weights.to(output))
    return [result.detach().cpu() for result in results]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    "shapes", [[(ROWS, 5), (7, 5, 6)], [(7, 6, 5), (5, ROWS)], [(5, ROWS), (ROWS, 6)]]
)
def test_each_form_and_its_gradients(shapes, is_transposed, dtype):
    """The operands are small integers, so every result is exact in any dtype."""
    operands = [torch.randint(-1, 2, shape) for shape in shapes]
    if is_transposed:
        operands = [x.mT.contiguous().mT for x in operands]
    expected = results_of(group_by_group, "cpu", torch.float64, *operands)
    actual = results_of(grouped, "tpu", dtype, *operands)
    assert_close(actual, expected, check_dtype=False, rtol=0, atol=0)


def test_a_nan_stays_in_its_group_with_padding_too():
    x, weights = torch.randn(ROWS, 5), torch.randn(7, 5, 6)
    x[[2, 68]] = weights[0] = torch.nan
    expected = results_of(group_by_group, "cpu", torch.float32, x, weights)
    for padding in (torch.tpu.Padding.OFF, torch.tpu.Padding.FORCE):
        with torch.tpu.padding(padding):
            actual = results_of(grouped, "tpu", torch.float32, x, weights)
        assert_close(actual, expected, equal_nan=True)


def test_ragged_dot_takes_sizes_and_a_tpu_gets_xlas_instruction():
    def ragged(x, weights):
        sizes = torch.tensor([0, *ENDS]).diff().to("tpu")
        return torch.tpu.ops.ragged_dot(x, weights, sizes)

    operands = torch.randn(ROWS, 5), torch.randn(7, 5, 6)
    with torch.tpu.padding(torch.tpu.Padding.OFF), torch.tpu.capture_programs() as programs:
        actual = results_of(ragged, "tpu", torch.float32, *operands)
    assert_close(actual, results_of(group_by_group, "cpu", torch.float32, *operands))
    text = "".join(program.stablehlo_for("v6e") for program in programs)
    # The result and the two gradients each take six passes in float32.
    assert (text.count('"chlo.ragged_dot"'), text.count("stablehlo.while")) == (3 * 6, 0)


@pytest.mark.parametrize(
    ("ends", "cause"), [([5, 4], "order"), ([5, 9], "range"), ([-1, 8], "range")]
)
def test_bad_offsets_are_a_fault_in_the_data(ends, cause):
    x, weights = torch.ones(8, 4, device="tpu"), torch.ones(2, 4, 4, device="tpu")
    output = F.grouped_mm(x, weights, offs=torch.tensor(ends).int().to("tpu"))
    with pytest.raises(RuntimeError, match=f"offs (is|are) out of {cause}"):
        output.cpu()


COMMON = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
}
MODELS = {
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 16, "head_dim": 8},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 8, "sliding_window": 4},
    "deepseek_v3": {
        **{"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "moe_intermediate_size": 16},
        **{"first_k_dense_replace": 1, "q_lora_rank": 16, "kv_lora_rank": 8},
        **{"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8, "num_key_value_heads": 4},
    },
}
KINDS = [pytest.param(kind, marks=[pytest.mark.slow] * (kind != "qwen3_moe")) for kind in MODELS]


def pair_of(kind):
    model = hf.AutoModelForCausalLM.from_config(
        hf.AutoConfig.for_model(kind, **COMMON | MODELS[kind])
    )
    return model, copy.deepcopy(model).to("tpu")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.usefixtures("first_sizes")
def test_a_model_trains_as_on_cpu_and_then_only_reads_its_loss(kind):
    batches = torch.randint(1, 64, (6, 2, 12))

    def losses(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for step, batch in enumerate(batches):
            if step == 3:
                torch.tpu.reset_stats()
            optimizer.zero_grad()
            loss = model(batch.to(model.device), labels=batch.to(model.device)).loss
            loss.backward()
            optimizer.step()
            yield loss.detach().cpu()

    expected, actual = (list(losses(model)) for model in pair_of(kind))
    assert (torch.tpu.stats()["compiles"], torch.tpu.stats()["host_reads"]) == (0, 3)
    assert_close(actual, expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.usefixtures("first_sizes")
def test_a_model_generates_as_on_cpu_and_settles(kind):
    on_cpu, ours = (model.eval() for model in pair_of(kind))
    options = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None}
    for index, prompt in enumerate(torch.randint(1, 64, (4, 2, 5))):
        if index == 3:
            torch.tpu.reset_stats()
        actual = ours.generate(prompt.to("tpu"), **options).cpu()
        assert torch.equal(actual, on_cpu.generate(prompt, **options))
    assert torch.tpu.stats()["compiles"] == 0
