"""A Llama whose activations outweigh its weights, at batches that do not fit in its memory."""

from dataclasses import dataclass, replace

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.contenders import Contender, Preparer
from benchmarks.timing import Timing, measure
from benchmarks.workloads import Round, Workload, Wrapper, trained, unwrapped

BATCH, LENGTH = 15, 128
YARDSTICK = "It fits, with `TORCH_TPU_RECOMPUTE=0`"


@dataclass(frozen=True, kw_only=True)
class DeepLlama(Workload):
    """Every row of a batch is the same, so that the losses at all sizes can be compared."""

    batch: int = BATCH
    has_checkpoints: bool = False

    def start(self, device: str, wrap: Wrapper = unwrapped) -> Round:
        torch.manual_seed(0)
        sizes = {"hidden_size": 128, "intermediate_size": 352, "num_attention_heads": 4}
        config = LlamaConfig(vocab_size=512, num_hidden_layers=12, use_cache=False, **sizes)
        model = wrap(LlamaForCausalLM(config).to(device))
        if self.has_checkpoints:
            model.gradient_checkpointing_enable()
        tokens = torch.randint(512, (1, LENGTH)).repeat(self.batch, 1).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        return trained(optimizer, lambda: model(tokens, labels=tokens).loss)


@dataclass(frozen=True, kw_only=True)
class Limited(Contender):
    limit: int
    batch: int
    recomputes: bool = True
    has_checkpoints: bool = False

    @property
    def environment(self) -> dict[str, str]:
        recomputes = str(int(self.recomputes))
        return {"TORCH_TPU_MEMORY_LIMIT": str(self.limit), "TORCH_TPU_RECOMPUTE": recomputes}

    def set_up(self, workload: Workload) -> Preparer:
        return super().set_up(
            replace(workload, batch=self.batch, has_checkpoints=self.has_checkpoints)
        )


WORKLOAD = DeepLlama(name="Deep Llama", twin="", rounds=12, warm_up_rounds=3)


def needed_bytes() -> int:
    """Return a limit under which BATCH is the largest that fits without recomputation."""
    step = WORKLOAD.start("tpu")
    for _ in range(WORKLOAD.warm_up_rounds):
        step()
    return int(torch.tpu.max_memory_allocated() * 1.02)


def time_tokens(limit: int) -> dict[Limited, Timing]:
    by_hand = {"recomputes": False, "has_checkpoints": True}
    contenders = [
        Limited(YARDSTICK, "tpu", limit=limit, batch=BATCH, recomputes=False),
        Limited("It fits", "tpu", limit=limit, batch=BATCH),
        Limited("A fifth too large", "tpu", limit=limit, batch=BATCH * 6 // 5),
        Limited("Three times too large", "tpu", limit=limit, batch=3 * BATCH),
        Limited(
            "`gradient_checkpointing_enable()`", "tpu", limit=limit, batch=3 * BATCH, **by_hand
        ),
    ]
    timings = dict(zip(contenders, measure(WORKLOAD, contenders).values(), strict=True))
    for contender, timing in timings.items():
        timing.rounds = [seconds / (contender.batch * LENGTH) for seconds in timing.rounds]
    return timings
