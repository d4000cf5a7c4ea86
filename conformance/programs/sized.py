"""Dry steps at the sizes of real models, where a compiler's choices of memory and order show."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from conformance.programs.job import RANKS, as_first_rank
from conformance.programs.recording import Workload
from torchtpu import tpu

STEADY_FSDP = "sized/fsdp"
LAYERS = 5
# By then FSDP2 has made its state, and the collectives have joined their programs.
SETTLING_STEPS = 4


class Layer(nn.Module):
    """Its attention is short enough for XLA, so that its programs hold no Mosaic kernel."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.norms, self.dropout = nn.ModuleList(nn.LayerNorm(width) for _ in range(2)), dropout
        self.projection, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.projection(self.norms[0](x)).unflatten(2, (3, -1, 128)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*parts, is_causal=True, dropout_p=self.dropout)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + F.dropout(self.down(F.gelu(self.up(self.norms[1](x)))), self.dropout)


def language_model(width: int, dropout: float = 0.0, words: int = 32768) -> nn.Sequential:
    with torch.device("tpu"):
        layers = [Layer(width, dropout) for _ in range(LAYERS)]
        return nn.Sequential(nn.Embedding(words, width), *layers, nn.Linear(width, words, False))


def stepping(model: nn.Module, inputs: Tensor, labels: Tensor, dtype: torch.dtype) -> Workload:
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> object:
        optimizer.zero_grad()
        with torch.autocast("tpu", dtype, enabled=dtype != torch.float32):
            F.cross_entropy(model(inputs).flatten(0, -2).float(), labels.flatten()).backward()
        optimizer.step()
        return model, optimizer

    return step


def tokens(batch: int) -> Tensor:
    return torch.zeros(batch, 512, dtype=torch.long).to("tpu")


def transformer(dtype: torch.dtype, dropout: float) -> Callable[[], Workload]:
    return lambda: stepping(language_model(1024, dropout), tokens(16), tokens(16), dtype)


def resnet() -> Workload:
    with torch.device("tpu"):
        model, images = torchvision.models.resnet50(), torch.empty(64, 3, 224, 224)
    return stepping(model, images, torch.zeros(64, dtype=torch.long).to("tpu"), torch.bfloat16)


def fsdp() -> Workload:
    model, mesh = language_model(2048), init_device_mesh("tpu", (RANKS,))
    for module in (*model[1:-1], model):
        fully_shard(
            module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        )
    return stepping(model, tokens(8), tokens(8), torch.float32)


# Each returns its step.
LOOPS: dict[str, Callable[[], Workload]] = {
    "sized/float32": transformer(torch.float32, 0),
    "sized/bfloat16": transformer(torch.bfloat16, 0.1),
    "sized/resnet": resnet,
    STEADY_FSDP: fsdp,
}


def in_steady_step(name: str, observe: Callable[[Workload], object]) -> None:
    """Have `observe` run one step of a loop that has settled."""

    def run() -> None:
        with tpu.dry_run(), tpu.padding(tpu.Padding.OFF):
            step = LOOPS[name]()
            for _ in range(SETTLING_STEPS):
                step()
            observe(step)

    as_first_rank(run)()
