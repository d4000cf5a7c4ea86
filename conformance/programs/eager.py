"""Eager loops, each of which meets another of the rules for cutting."""

import torch
from torch import nn

from conformance.programs.models import STEPS, WIDTH, WORDS, batch, blocks, train
from conformance.programs.recording import Workload
from torchtpu import tpu


def deep_encoder() -> object:
    """Both the layers and the optimizer's foreach ops are cut where they repeat."""
    layers = (nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0.0) for _ in range(12))
    model = nn.Sequential(*layers).to("tpu")
    return train(model, torch.optim.AdamW(model.parameters(), foreach=True))


def partial_write() -> object:
    """The buffer is large enough that a cut between the read and the write spares a copy."""
    buffer, totals = torch.zeros(1024, 1024, device="tpu"), []
    tpu.synchronize()
    for row in range(STEPS):
        totals.append(buffer.sum())
        buffer[row] = torch.ones(1024, device="tpu")
    return buffer, totals


def long_stack() -> object:
    """The stack is done in chunks, and the ops before it are too many for one program."""
    states = [batch()]
    for _ in range(150):
        states.append((states[-1] * 0.5).tanh())
    return torch.stack(states)


def unsettled_index() -> object:
    """The indices come from floats, so the host has no bounds for them and reads each flag."""
    table, model = nn.Embedding(WORDS, WIDTH).to("tpu"), blocks(1)
    optimizer = torch.optim.SGD([*table.parameters(), *model.parameters()], lr=0.1)
    counts, losses = torch.zeros(WORDS, device="tpu"), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        indices = (batch().sigmoid() * (WORDS - 1)).long().flatten()
        counts.index_add_(0, indices, torch.ones_like(indices, dtype=counts.dtype))
        loss = model(table(indices)).square().mean()
        loss.backward()
        optimizer.step()
        # A dry run has no flags, and this read has the loop recorded with real ones.
        losses.append(loss.item())
    return table, model, counts, losses


def accumulation() -> object:
    model = blocks(6)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(STEPS):
        for _ in range(3):
            (model(batch()).square().mean() / 3).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


WORKLOADS: list[Workload] = [deep_encoder, partial_write, long_stack, unsettled_index, accumulation]
