"""Steps that are captured in a TPUGraph, or by make_graphed_callables."""

from collections.abc import Callable

import torch

from conformance.programs.models import STEPS, Decoder, batch, blocks, train, training_step
from conformance.programs.recording import Workload
from torchtpu import tpu


def replayed(step: Callable[[], object]) -> object:
    graph = tpu.TPUGraph()
    with tpu.graph(graph):
        results = step()
    for _ in range(STEPS):
        graph.replay()
    return graph, results


def training() -> object:
    model, x = blocks(2), batch()
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
    # The optimizer makes its state here, which the graph must not do at each replay.
    training_step(model, optimizer, x)
    return replayed(lambda: training_step(model, optimizer, x))


def decoding() -> object:
    """The token and the position are inputs of the graph, so it must check them as indices."""
    return replayed(Decoder(depth=2))


def decoding_with_reads() -> object:
    """Each read settles the checks before it, which decides what the next replay may donate."""
    decoder, graph, tokens = Decoder(depth=2), tpu.TPUGraph(), []
    with tpu.graph(graph):
        decoder()
    for _ in range(STEPS):
        graph.replay()
        tokens.append(decoder.token.item())
    return graph, tokens


def dropout() -> object:
    model, x = blocks(2, dropout=0.5), batch()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return replayed(lambda: training_step(model, optimizer, x))


def graphed_callable() -> object:
    model = blocks(2, dropout=0.5)
    graphed = tpu.make_graphed_callables(model, (batch(),))
    return train(graphed, torch.optim.SGD(model.parameters(), lr=0.1))


WORKLOADS: list[Workload] = [training, decoding, decoding_with_reads, dropout, graphed_callable]
