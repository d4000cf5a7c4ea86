"""Runs in vLLM's own environment. It answers each line of requests with a line of tokens."""

import json
import os
import sys


def main(model: str, cache_tokens: str) -> None:
    # What vLLM prints must not be taken for an answer.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="ERROR")
    from vllm import LLM, SamplingParams

    sizes = {"block_size": 16, "num_gpu_blocks_override": int(cache_tokens) // 16}
    llm = LLM(model, dtype="float32", max_num_seqs=8, max_model_len=2048, **sizes)
    for line in sys.stdin:
        prompts, counts = zip(*json.loads(line), strict=True)
        outputs = llm.generate(
            [{"prompt_token_ids": prompt} for prompt in prompts],
            [SamplingParams(temperature=0, max_tokens=n, ignore_eos=True) for n in counts],
            use_tqdm=False,
        )
        tokens = [token for output in outputs for token in output.outputs[0].token_ids]
        print(json.dumps(tokens), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
