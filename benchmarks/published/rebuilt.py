"""A script for `torchtpu plan --dry`, which rebuilds the workload behind a published figure."""

import json
import os
import sys
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

HEAD = 128


@dataclass(frozen=True)
class Transformer:
    """A model like Llama. With no vocabulary, it is a diffusion model's block."""

    layers: int
    width: int
    hidden: int
    heads: int
    key_heads: int
    vocabulary: int


@dataclass(frozen=True)
class Run:
    model: Transformer | None
    """None stands for ResNet-50."""
    batch: int
    length: int = 0
    weights: str = "float32"
    recomputes: bool = True
    fuses_loss: bool = False
    optimizer: str | None = "AdamW"
    """With none, the run is one forward pass."""


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class Layer(nn.Module):
    def __init__(self, model: Transformer) -> None:
        super().__init__()
        self.is_language, width = model.vocabulary > 0, model.width
        self.norms = nn.ModuleList(nn.RMSNorm(width) for _ in range(2))
        heads = model.heads, model.key_heads, model.key_heads
        self.projections = nn.ModuleList(nn.Linear(width, count * HEAD, False) for count in heads)
        self.out = nn.Linear(model.heads * HEAD, width, False)
        self.up = nn.Linear(width, model.hidden, False)
        self.down = nn.Linear(model.hidden, width, False)
        self.gate = nn.Linear(width, model.hidden, False) if self.is_language else None

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normal = self.norms[0](x)
        q, k, v = (p(normal).unflatten(-1, (-1, HEAD)).transpose(1, 2) for p in self.projections)
        mixed = F.scaled_dot_product_attention(
            rotated(q, cos, sin),
            rotated(k, cos, sin),
            v,
            is_causal=self.is_language,
            enable_gqa=True,
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normal = self.norms[1](x)
        hidden = self.up(normal)
        return x + self.down(F.silu(self.gate(normal)) * hidden if self.gate else F.gelu(hidden))


class Network(nn.Module):
    def __init__(self, run: Run, model: Transformer) -> None:
        super().__init__()
        self.run, self.vocabulary = run, model.vocabulary
        self.embedding = nn.Embedding(max(model.vocabulary, 1), model.width)
        self.layers = nn.ModuleList(Layer(model) for _ in range(model.layers))
        self.head = nn.Linear(model.width, max(model.vocabulary, 1), False)

    def forward(self, tokens: Tensor) -> Tensor:
        x, angles = self.embedding(tokens), torch.rand(tokens.shape[1], HEAD, device="tpu")
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer in self.layers:
            if self.run.recomputes:
                x = checkpoint(layer, x, cos, sin, use_reentrant=False)
            else:
                x = layer(x, cos, sin)
        if not self.vocabulary:
            return x.float().square().mean()
        if self.run.fuses_loss:
            return F.linear_cross_entropy(x.flatten(0, 1), self.head.weight, tokens.flatten())
        return F.cross_entropy(self.head(x).flatten(0, 1).float(), tokens.flatten())


def transformer(run: Run, shape: Transformer) -> tuple[nn.Module, Tensor]:
    with torch.device("meta"):
        model = Network(run, shape).to(getattr(torch, run.weights))
    if run.optimizer and os.environ["WORLD_SIZE"] != "1":
        dist.init_process_group("tpu_dist")
        policy = MixedPrecisionPolicy(torch.bfloat16, getattr(torch, run.weights))
        for module in [*model.layers, model]:
            fully_shard(module, mp_policy=policy)
    model.to_empty(device="tpu")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    return model, torch.zeros(run.batch, run.length, dtype=torch.long).to("tpu")


def main(run: Run) -> None:
    if run.model:
        model, batch = transformer(run, run.model)
    else:
        from torchvision.models import resnet50  # It takes seconds to import.

        dist.init_process_group("tpu_dist")
        model = nn.parallel.DistributedDataParallel(resnet50().to("tpu"))
        batch = torch.zeros(run.batch, 3, 224, 224).to("tpu")
    options = {"momentum": 0.9} if run.optimizer == "SGD" else {}
    optimizer = getattr(torch.optim, run.optimizer or "SGD")(model.parameters(), **options)
    while True:
        # A step with no gradients does nothing but mark the end of a forward pass.
        with torch.set_grad_enabled(run.optimizer is not None):
            loss = model(batch).mean()
        if run.optimizer:
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    fields = json.loads(sys.argv[1])
    # The published runs gave float32 one bfloat16 pass.
    with torch.tpu.precision(torch.tpu.Precision.DEFAULT):
        main(Run(**fields | {"model": fields["model"] and Transformer(**fields["model"])}))
