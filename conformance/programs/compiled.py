"""Graphs from torch.compile."""

import torch

from conformance.programs.models import STEPS, Decoder, batch, blocks, train
from conformance.programs.recording import Workload
from torchtpu import tpu


def equal_layers() -> object:
    """The forward and the backward graph each become a chain."""
    model = blocks(12)
    return train(torch.compile(model, fullgraph=True), torch.optim.SGD(model.parameters(), lr=0.1))


def optimizer_step() -> object:
    model = blocks(3)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    step = torch.compile(optimizer.step)
    for _ in range(STEPS):
        step()
    return model, optimizer


def decoding() -> object:
    decoder = Decoder(depth=4)
    step = torch.compile(decoder, fullgraph=True)
    for _ in range(STEPS):
        step()
    return decoder


def dynamic_sizes() -> object:
    """The rows are exact at first, are then padded, and at last outgrow their bucket."""
    model, results = torch.compile(blocks(16), fullgraph=True), []
    # No other workload pads automatically, so no sizes but these are remembered.
    with tpu.padding(tpu.Padding.AUTO), torch.no_grad():
        for rows in (9, 11, 13, 20):
            x = batch(rows)
            torch._dynamo.mark_dynamic(x, 0)
            results.append(model(x))
            tpu.synchronize()
    return results


WORKLOADS: list[Workload] = [equal_layers, optimizer_step, decoding, dynamic_sizes]
