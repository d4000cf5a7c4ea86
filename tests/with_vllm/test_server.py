import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import openai
import pytest
import transformers as hf

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURNS = [{"role": "user", "content": "What is the capital of France?"}]


@contextlib.contextmanager
def client_of_a_server(*options, **environment):
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", MODEL, "--dtype=float32", *options]
    command += ["--host=127.0.0.1", f"--port={port}", "--max-model-len=256", "--max-num-seqs=4"]
    command += ["--max-num-batched-tokens=16", "--kv-cache-memory-bytes=100000000"]
    variables = os.environ | environment | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    with subprocess.Popen(command, env=variables, start_new_session=True) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(openai.APIConnectionError):
                    client.models.list()
                    break
                time.sleep(0.5)
            yield client
        finally:
            os.killpg(process.pid, signal.SIGKILL)


# The model has nine heads, so two ranks can only be two replicas.
@pytest.mark.parametrize("ranks", ["-tp=1", "-dp=2", "-tp=3"])
def test_the_server_answers_as_transformers_does(ranks):
    chat = hf.pipeline("text-generation", MODEL, device="cpu", dtype="float32")
    expected = chat(TURNS, max_new_tokens=12, do_sample=False)[0]["generated_text"][-1]["content"]
    asked = {"model": MODEL, "messages": TURNS, "max_tokens": 12, "temperature": 0}
    with client_of_a_server(*ranks.split("=")) as client:
        create = client.chat.completions.create
        assert create(**asked).choices[0].message.content == expected
        assert (
            "".join(c.choices[0].delta.content or "" for c in create(**asked, stream=True))
            == expected
        )
        assert "Paris" in expected
        banned = create(**asked, extra_body={"bad_words": ["Paris"]})
        assert "Paris" not in banned.choices[0].message.content
        schema = {
            "type": "json_schema",
            "json_schema": {"name": "city", "schema": {"enum": ["Lyon"]}},
        }
        assert (
            json.loads(create(**asked, response_format=schema).choices[0].message.content) == "Lyon"
        )


def test_a_second_start_compiles_nothing_even_after_the_script_has_used_the_device(tmp_path):
    from tiny import saved

    saved("qwen3", tmp_path / "model")
    (tmp_path / "start.py").write_text(
        """
import sys, torch, tiny
def compiles(_model):
    return torch.tpu.stats()["compiles"]
if __name__ == "__main__":
    torch.ones(1, device="tpu").item()
    with tiny.serving(sys.argv[1]) as llm:
        print("compiles", *llm.apply_model(compiles))
"""
    )
    variables = {
        "TORCH_TPU_CACHE_DIR": str(tmp_path / "cache"),
        "PYTHONPATH": str(Path(__file__).parent),
    }
    variables |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}
    command = [sys.executable, tmp_path / "start.py", tmp_path / "model"]
    first, second = (
        subprocess.check_output(command, env=os.environ | variables, text=True) for _ in range(2)
    )
    assert ("compiles 0\n" in first, "compiles 0\n" in second) == (False, True)
