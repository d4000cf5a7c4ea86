"""The small models and steps that several kinds of workload share."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTH = 16
WORDS = 32
# The first step makes the optimizer's state, and by the third a loop has settled.
STEPS = 3


def batch(rows: int = 4) -> Tensor:
    return torch.randn(rows, WIDTH).to("tpu")


class Block(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(WIDTH), nn.Dropout(dropout)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        change: Tensor = self.down(self.dropout(F.gelu(self.up(self.norm(x)))))
        return x + change


def blocks(depth: int, dropout: float = 0.0) -> nn.Sequential:
    return nn.Sequential(*(Block(dropout) for _ in range(depth))).to("tpu")


class Decoder(nn.Module):
    """Each call takes the last token, writes to static caches, and chooses the next token."""

    def __init__(self, depth: int, length: int = 8) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.projections = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH) for _ in range(depth))
        self.blocks = blocks(depth)
        self.to("tpu")
        self.keys = [torch.zeros(1, length, WIDTH, device="tpu") for _ in range(depth)]
        self.values = [torch.zeros(1, length, WIDTH, device="tpu") for _ in range(depth)]
        self.token = torch.zeros(1, 1, dtype=torch.int64, device="tpu")
        self.position = torch.zeros(1, dtype=torch.int64, device="tpu")

    @torch.no_grad()
    def forward(self) -> None:
        x = self.embedding(self.token)
        is_seen = torch.arange(self.keys[0].shape[1], device="tpu")[None] <= self.position
        layers = zip(self.projections, self.blocks, self.keys, self.values, strict=True)
        for projection, block, keys, values in layers:
            query, key, value = projection(x).chunk(3, -1)
            keys.index_copy_(1, self.position, key)
            values.index_copy_(1, self.position, value)
            x = block(x + F.scaled_dot_product_attention(query, keys, values, is_seen))
        self.token.copy_(self.head(x).argmax(-1))
        self.position.add_(1)


def training_step(
    model: Callable[[Tensor], Tensor], optimizer: torch.optim.Optimizer, x: Tensor
) -> Tensor:
    optimizer.zero_grad()
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    return loss.detach()


def train(model: Callable[[Tensor], Tensor], optimizer: torch.optim.Optimizer) -> object:
    return model, optimizer, [training_step(model, optimizer, batch()) for _ in range(STEPS)]
