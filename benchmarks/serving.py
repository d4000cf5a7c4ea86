"""The workloads of a server: weights in fewer bits, and continuous batching."""

import itertools
import json
import random
import subprocess
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel

from benchmarks.workloads import SMOLLM2, Decoding, Round, Workload, Wrapper, smollm2, unwrapped

VLLM_PYTHON = Path(__file__).parent.parent / ".venv-vllm/bin/python"


@dataclass(frozen=True, kw_only=True)
class Int8Decoding(Decoding):
    twin: str = ""

    def model(self) -> PreTrainedModel:
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        quantize_(model := smollm2(), Int8WeightOnlyConfig())
        return model


@dataclass(frozen=True, kw_only=True)
class Serving(Workload):
    """Each round brings requests of new lengths, which join and leave a running batch."""

    units: int = 32
    twin: str = ""
    tolerance: float = 0
    warm_up_rounds: int = 1
    is_also_compiled: bool = False
    meets_inductor: bool = False

    def requests(self, seed: int) -> list[tuple[list[int], int]]:
        """Return each one's prompt, and the length of its answer."""
        draw = random.Random(seed)
        return [
            (draw.choices(range(1000, 5000), k=draw.randint(8, 96)), draw.randint(8, 40))
            for _ in range(self.units)
        ]

    def start_with_vllm(self, cache_tokens: int) -> Round:
        script = Path(__file__).with_name("vllm_engine.py")
        command, rounds = [VLLM_PYTHON, "-P", script, SMOLLM2, str(cache_tokens)], itertools.count()
        engine = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

        def serve() -> torch.Tensor:
            print(json.dumps(self.requests(next(rounds))), file=engine.stdin, flush=True)
            return torch.tensor(json.loads(engine.stdout.readline()))

        return serve

    def start(self, device: str, wrap: Wrapper = unwrapped) -> Round:
        model, rounds = smollm2().to(device), itertools.count()
        sizes = ContinuousBatchingConfig(
            max_requests_per_batch=8, num_blocks=16, max_batch_tokens=512
        )
        manager = model.init_continuous_batching(GenerationConfig(eos_token_id=-1), sizes)

        def serve() -> torch.Tensor:
            if not manager.warmed_up:
                manager.warmup()
            manager.start()
            requests = [
                manager.add_request(prompt, max_new_tokens=count)
                for prompt, count in self.requests(next(rounds))
            ]
            answers = [manager.get_result(timeout=600) for _ in requests]
            manager.stop(keep_for_next_session=True)
            tokens = {answer.request_id: answer.generated_tokens for answer in answers}
            return torch.tensor([token for request in requests for token in tokens[request]])

        return serve


_STATIC = {"static_cache": True, "prompt_lengths": (8,), "rounds": 6}
SERVING = Serving(name="SmolLM2 request, served", rounds=3)
WORKLOADS = [
    Int8Decoding(name="SmolLM2 token, int8", in_float32=Decoding(name="", **_STATIC), **_STATIC),
    SERVING,
]
