import gc
import random

import pytest
import torch
from tiny import VOCABULARY, answers, greedy, prompts, saved, serving, tokens
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError

PROMPT = prompts(1)[0]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    model = saved("qwen3", folder := tmp_path_factory.mktemp("model"))
    with serving(folder, max_num_seqs=16, num_gpu_blocks_override=24) as llm:
        torch.tpu.reset_stats()
        yield model, llm


@pytest.fixture(autouse=True)
def nothing_compiles_after_the_warm_up():
    yield
    assert torch.tpu.stats()["compiles"] == 0


def test_a_seeded_request_draws_the_same_in_any_batch(served):
    _, llm = served
    seeded = SamplingParams(seed=-5, top_p=0.9, max_tokens=40, ignore_eos=True)
    (alone,) = tokens(llm, [PROMPT], seeded)
    others = [SamplingParams(top_k=n, max_tokens=60, ignore_eos=True) for n in range(12)]
    assert tokens(llm, [*prompts(12, 1), PROMPT], [*others, seeded])[-1] == alone
    assert tokens(llm, [PROMPT], temperature=1, seed=6, top_p=0.9, max_tokens=40) != [alone]


def kept(p, top_k=0, top_p=1, min_p=0, **_):
    p = p.where(p >= min_p * p.max(), 0)
    p = p.where(p >= p.topk(top_k or len(p)).values[-1], 0)
    falling, order = (p / p.sum()).sort(descending=True)
    p[order[falling.cumsum(0) - falling >= top_p]] = 0
    return p / p.sum()


@pytest.mark.parametrize("options", [{}, {"top_k": 7, "top_p": 0.8}, {"min_p": 0.2}], ids=str)
def test_frequencies_match_the_softmax(served, options):
    model, llm = served
    expected = kept(
        (model(torch.tensor([[3, 4]])).logits[0, -1].double() / 0.8).softmax(0), **options
    )
    drawn = tokens(llm, [[3, 4]] * 2000, temperature=0.8, max_tokens=1, **options)
    counts = torch.tensor(drawn).flatten().bincount(minlength=VOCABULARY)
    assert not counts[expected == 0].any()
    assert ((counts - 2000 * expected).abs() <= 4 * (2000 * expected).sqrt() + 2).all()


def test_biases_penalties_and_bans_change_the_choice_as_they_are_defined(served):
    model, llm = served
    allowed, stop = list(range(40)), greedy(model, PROMPT, 1)[0]

    def change(logits, answer):
        logits[7] += 2
        seen, counts = (
            list({*PROMPT, *answer}),
            torch.tensor(answer).long().bincount(minlength=VOCABULARY),
        )
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / 1.3, logits[seen] * 1.3)
        return (logits - 0.4 * counts - 0.2 * (counts > 0))[:40]

    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.2}
    options = {"logit_bias": {7: 2}, "allowed_token_ids": allowed, "max_tokens": 30}
    assert tokens(llm, [PROMPT], **penalties, **options) == [greedy(model, PROMPT, 30, change)]
    assert tokens(llm, [PROMPT], stop_token_ids=[stop]) == [[stop]]
    assert stop not in tokens(llm, [PROMPT], stop_token_ids=[stop], min_tokens=5)[0][:5]


def test_log_probabilities_are_the_models(served):
    model, llm = served
    asked = [{"logprobs": 3, "prompt_logprobs": 2}, {}, {"logprob_token_ids": [9, 2]}]
    params = [SamplingParams(max_tokens=4, ignore_eos=True, **each) for each in asked]
    first, plain, named = answers(llm, [PROMPT] * 3, params)
    assert plain.outputs[0].logprobs is None
    for answer, scores in [(first, first.prompt_logprobs[1:]), (named, [])]:
        whole, scores = (
            [*PROMPT, *answer.outputs[0].token_ids],
            [*scores, *answer.outputs[0].logprobs],
        )
        rows = model(torch.tensor([whole[:-1]])).logits[0].log_softmax(1)[-len(scores) :]
        for index, (row, score) in enumerate(zip(rows, scores, strict=True), -len(scores)):
            others = (
                row.topk(3 if index >= -4 else 2).indices.tolist() if answer is first else [9, 2]
            )
            expected = {token: row[token].item() for token in [whole[index], *others]}
            assert {t: each.logprob for t, each in score.items()} == pytest.approx(
                expected, abs=1e-4
            )
            assert score[whole[index]].rank == (row >= row[whole[index]]).sum()


def test_a_parameter_that_is_not_served_is_refused(served):
    with pytest.raises(VLLMValidationError, match="prompt_logprob_token_ids is not served"):
        tokens(served[1], [[3, 4]], prompt_logprob_token_ids=[[5]])


def test_pages_full_of_nan_reach_no_new_request(served):
    model, llm = served
    llm.reset_prefix_cache()

    def spoil(served_model):
        with torch.inference_mode():
            for layer in served_model.modules():
                if hasattr(layer, "kv_cache"):
                    layer.kv_cache.copy_(torch.full(layer.kv_cache.shape, torch.nan))

    llm.apply_model(spoil)
    assert tokens(llm, prompts(4), max_tokens=9) == [greedy(model, p, 9) for p in prompts(4)]


def test_hundreds_of_requests_leave_memory_flat_and_bad_ones_fail_alone(served):
    model, llm = served
    engine, draw, held = llm.llm_engine, random.Random(0), []
    for batch in range(10):
        asked = {
            f"{batch}-{n}": draw.choices(range(VOCABULARY), k=draw.randint(1, 100))
            for n in range(50)
        }
        params = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)
        names = [engine.add_request(n, {"prompt_token_ids": p}, params) for n, p in asked.items()]
        for bad, cause in [([1] * 200, "context length"), ([VOCABULARY], "vocabulary")]:
            with pytest.raises(VLLMValidationError, match=cause):
                engine.add_request("bad", {"prompt_token_ids": bad}, params)
        outputs = engine.step()
        engine.abort_request(names[:10:2], internal=True)
        while engine.has_unfinished_requests():
            outputs += engine.step()
        done = {
            each.request_id: list(each.outputs[0].token_ids) for each in outputs if each.finished
        }
        kept = {name: p for n, (name, p) in enumerate(asked.items()) if n >= 10 or n % 2}
        assert done == {name: greedy(model, prompt, 3) for name, prompt in kept.items()}
        gc.collect()
        held.append(torch.tpu.memory_allocated())
    assert len(set(held)) == 1
