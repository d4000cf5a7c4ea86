"""Small random models, served by vLLM in this process."""

import contextlib
import random

import torch
import transformers as hf
from vllm import LLM, SamplingParams

VOCABULARY = 128
SIZES = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 64, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128}
KINDS = {
    "llama": {},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gemma3_text": {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]},
}


def saved(kind, folder):
    torch.manual_seed(0)
    options = SIZES | KINDS[kind] | {"eos_token_id": 1, "tie_word_embeddings": False}
    config = hf.AutoConfig.for_model(kind, vocab_size=VOCABULARY, initializer_range=0.3, **options)
    model = hf.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    model.save_pretrained(folder)
    return model


@contextlib.contextmanager
def serving(folder, **options):
    """The cache is too small for four long requests, and a step too short for a long prompt."""
    sizes = {"block_size": 16, "num_gpu_blocks_override": 10, "max_num_batched_tokens": 16}
    usual = {"dtype": "float32", "max_num_seqs": 4, "skip_tokenizer_init": True}
    llm = LLM(str(folder), disable_log_stats=False, **sizes | usual | options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def prompts(count, seed=0):
    """They all begin with the same page."""
    draw = random.Random(seed)
    return [
        [*range(5, 23), *draw.choices(range(VOCABULARY), k=draw.randint(1, 25))]
        for _ in range(count)
    ]


def answers(llm, prompts, params=None, **options):
    params = params or SamplingParams(**{"temperature": 0, "ignore_eos": True} | options)
    return llm.generate([{"prompt_token_ids": each} for each in prompts], params, use_tqdm=False)


def tokens(llm, prompts, params=None, **options):
    return [list(each.outputs[0].token_ids) for each in answers(llm, prompts, params, **options)]


def greedy(model, prompt, count, change=lambda logits, answer: logits):
    answer = []
    for _ in range(count):
        logits = model(torch.tensor([prompt + answer])).logits[0, -1]
        answer.append(int(change(logits, answer).argmax()))
    return answer
