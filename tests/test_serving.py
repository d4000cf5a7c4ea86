"""Transformers' continuous batching, and its server."""

import contextlib
import copy
import random
import socket
import subprocess
import sys
import time

import pytest
import torch
import transformers as hf

SIZES = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 64, "vocab_size": 128}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
LATENTS = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
MODELS = {
    "llama": HEADS,
    "mistral": {**HEADS, "sliding_window": 12},
    "deepseek_v3": {"num_attention_heads": 2, "num_key_value_heads": 2, "v_head_dim": 4, **LATENTS},
}
slow = pytest.mark.slow


def new_model(kind="llama"):
    config = hf.AutoConfig.for_model(kind, **SIZES, **MODELS[kind], initializer_range=0.3)
    return hf.AutoModelForCausalLM.from_config(config).eval()


@contextlib.contextmanager
def server(model, device, generation=None, **options):
    """Yield a function that serves requests of random lengths, and returns their tokens."""
    generation = hf.GenerationConfig(eos_token_id=-1, **generation or {})
    options = {"max_requests_per_batch": 4, "max_batch_tokens": 16, "page_size": 16} | options
    with (
        copy.deepcopy(model)
        .to(device)
        .continuous_batching_context_manager(
            generation, continuous_batching_config=hf.ContinuousBatchingConfig(**options)
        ) as manager
    ):

        def serve(seed, count=12):
            draw = random.Random(seed)
            for index in range(count):
                prompt = draw.choices(range(128), k=draw.randint(1, 40))
                manager.add_request(prompt, f"{seed}-{index}", max_new_tokens=draw.randint(1, 9))
            count *= generation.num_return_sequences or 1
            answers = [manager.get_result(timeout=300) for _ in range(count)]
            assert not any(answer.error for answer in answers)
            return {answer.request_id: answer.generated_tokens for answer in answers}

        serve.manager = manager
        yield serve


@pytest.mark.parametrize("kind", [pytest.param(k, marks=[slow] * (k != "llama")) for k in MODELS])
@pytest.mark.usefixtures("first_sizes")
def test_requests_of_any_length_get_the_cpus_tokens_with_no_compile_and_no_copy(kind):
    model = new_model(kind)
    with server(model, "cpu", num_blocks=32) as serve:
        expected = [serve(0), serve(1)]
    with server(model, "tpu", num_blocks=4096) as serve:
        torch.tpu.synchronize()
        torch.tpu.reset_stats()
        torch.tpu.reset_peak_memory_stats()
        assert [serve(0), serve(1)] == expected
        assert torch.tpu.stats()["compiles"] == 0
        half = serve.manager.batch_processor.cache.cache_tensor.nbytes / 2
        assert torch.tpu.max_memory_allocated() - torch.tpu.memory_allocated() < half


def test_a_server_that_is_stopped_and_started_again_keeps_its_answers():
    model, prompt = new_model(), torch.arange(1, 9)[None]
    with server(model, "cpu", num_blocks=32) as serve:
        expected = serve(1, count=4)
    with server(model, "tpu", num_blocks=32) as serve:
        serve(0, count=4)
        serve.manager.stop(keep_for_next_session=True)
        alone = serve.manager.model.generate(prompt.to("tpu"), max_new_tokens=3)
        serve.manager.start()
        assert serve(1, count=4) == expected
    assert alone.tolist() == model.generate(prompt, max_new_tokens=3).tolist()


@slow
@pytest.mark.parametrize(
    ("generation", "options"),
    [
        ({"do_sample": True, "top_k": 1, "num_return_sequences": 2}, {"num_blocks": 64}),
        ({}, {"num_blocks": 6, "cpu_offload_space": 0.001}),
        ({}, {"num_blocks": 64, "kv_padding_interval_size": 16, "use_async_batching": True}),
        ({}, {"num_blocks": 64, "default_compile_level": 1}),
    ],
    ids=["forked", "offloaded", "growing", "compiled"],
)
def test_the_other_paths_give_the_cpus_tokens(generation, options):
    model = new_model()
    with (
        server(model, "cpu", generation, num_blocks=64) as plain,
        server(model, "tpu", generation, **options) as ours,
    ):
        assert ours(0) == plain(0)


@slow
@pytest.mark.usefixtures("first_sizes")
def test_the_cache_is_sized_by_the_devices_memory():
    free, _ = torch.tpu.mem_get_info()
    with server(new_model(), "tpu", max_memory_percent=0.002) as serve:
        assert len(serve(0)) == 12
        assert 0.001 < serve.manager.batch_processor.cache.cache_tensor.nbytes / free < 0.002


@slow
def test_transformers_own_server_answers_as_generate_does(tmp_path):
    import openai

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    turns = [{"role": "user", "content": "What is the capital of France?"}]
    chat = hf.pipeline("text-generation", name, device="cpu", dtype="float32")
    expected = chat(turns, max_new_tokens=8, do_sample=False)[0]["generated_text"][-1]["content"]
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", name]
    command += ["--device=tpu", "--dtype=float32", "--continuous-batching", "--cb-num-blocks=8"]
    with subprocess.Popen([*command, "--host=127.0.0.1", f"--port={port}"]) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.5)
            client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
            reply = client.chat.completions.create(
                model=name, messages=turns, max_tokens=8, temperature=0
            )
        finally:
            process.kill()
    assert reply.choices[0].message.content == expected
