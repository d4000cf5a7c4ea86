import pytest
import torch
from tiny import KINDS, answers, greedy, prompts, saved, serving, tokens


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_a_model_gives_transformers_tokens_through_prefix_hits_and_preemption(
    kind, ranks, tmp_path
):
    model = saved(kind, tmp_path)
    with serving(tmp_path, tensor_parallel_size=ranks) as llm:
        assert tokens(llm, prompts(8), max_tokens=30) == [greedy(model, p, 30) for p in prompts(8)]
        counts = {each.name: getattr(each, "value", 0) for each in llm.get_metrics()}
    assert counts["vllm:num_preemptions"] > 0
    assert counts["vllm:prefix_cache_hits"] > 0


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "bfloat16"},
        {"quantization": "int8"},
        {"kv_cache_dtype": "fp8", "enforce_eager": True},
    ],
    ids=str,
)
def test_fewer_bits_keep_the_likelihood_of_a_prompt(options, tmp_path):
    model, (prompt,) = saved("qwen3", tmp_path), prompts(1)
    expected = model(torch.tensor([prompt]), labels=torch.tensor([prompt])).loss.item()
    with serving(tmp_path, **options) as llm:
        (answer,) = answers(llm, [prompt], max_tokens=1, prompt_logprobs=0)
        (dtypes,) = llm.apply_model(lambda model: {x.dtype for x in model.buffers()})
    scores = [
        each[token].logprob
        for each, token in zip(answer.prompt_logprobs[1:], prompt[1:], strict=True)
    ]
    loss = -sum(scores) / len(scores)
    assert 1e-5 < abs(loss / expected - 1) < 0.02
    assert (torch.int8 in dtypes) == ("quantization" in options)


def test_what_is_not_served_is_refused_at_the_start(tmp_path):
    saved("qwen3", tmp_path)
    with (
        pytest.raises(ValueError, match="does not serve LoRA"),
        serving(tmp_path, enable_lora=True),
    ):
        pass
