"""A recurrent layer is one loop on the device, forward and backward."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from parity import assert_matches_cpu, assert_raises_as_cpu
from torch import nn
from torch.nn.utils import rnn

LAYERS = {
    "lstm": functools.partial(nn.LSTM, num_layers=2, bidirectional=True),
    "projected": functools.partial(nn.LSTM, proj_size=2, batch_first=True),
    "gru": functools.partial(nn.GRU, bidirectional=True),
    "tanh": functools.partial(nn.RNN, bias=False),
    "relu": functools.partial(nn.RNN, nonlinearity="relu", batch_first=True),
}


def applied(layer, lengths=None):
    """Return a function of the input and the weights. Its first state has a gradient too."""
    names = [name for name, _ in layer.named_parameters()]

    def run(x, *weights):
        count = layer.num_layers * (1 + layer.bidirectional)
        state = (
            x.sum((int(layer.batch_first), 2))[:, None].sin().expand(count, -1, layer.hidden_size)
        )
        if isinstance(layer, nn.LSTM):
            state = state[..., : layer.proj_size or None], state.cos()
        if lengths:
            x = rnn.pack_padded_sequence(x, lengths, layer.batch_first, enforce_sorted=False)
        y, state = torch.func.functional_call(
            layer, dict(zip(names, weights, strict=True)), (x, state)
        )
        if lengths:
            y = rnn.pad_packed_sequence(y, layer.batch_first, padding_value=7, total_length=6)
        return y, state

    return run


@pytest.mark.parametrize("lengths", [None, [2, 5, 1, 5, 3]], ids=["dense", "packed"])
@pytest.mark.parametrize("kind", LAYERS)
def test_results_and_gradients_are_the_cpus(kind, lengths):
    layer = LAYERS[kind](3, 4)
    inputs = torch.randn(5, 5, 3), *(weight.detach() for weight in layer.parameters())
    with torch.tpu.padding(torch.tpu.Padding.FORCE if lengths else torch.tpu.Padding.OFF):
        assert_matches_cpu(applied(layer, lengths), *inputs, gradients=True)


@pytest.mark.parametrize("kind", ["projected", "gru"])
def test_second_derivatives(kind):
    layer = LAYERS[kind](2, 3)

    def penalty(x, *weights):
        (y, _), _ = applied(layer, [2, 1])(x, *weights)
        return torch.autograd.grad(y.square().sum(), x, create_graph=True)

    inputs = torch.randn(2, 2, 2), *(weight.detach() for weight in layer.parameters())
    assert_matches_cpu(penalty, *inputs, gradients=True)


def test_batched_gradients_one_step_and_outputs_that_are_changed_in_place():
    layer = nn.GRU(2, 3)

    def jacobian(x):
        moved = copy.deepcopy(layer).to(x.device)
        return torch.autograd.functional.jacobian(lambda x: moved(x)[0].relu_(), x, vectorize=True)

    assert_matches_cpu(jacobian, torch.randn(1, 2))


def test_dropout_comes_between_layers_and_autocast_narrows_them():
    layer, x = nn.LSTM(4, 8, 2, dropout=0.5).tpu(), torch.randn(6, 3, 4).tpu()
    (first, (hidden, _)), (second, (again, _)) = layer(x), layer(x)
    assert first.all()
    assert not torch.equal(first, second)
    assert torch.equal(hidden[0], again[0])
    with torch.autocast("tpu", torch.bfloat16):
        narrow = layer.eval()(x)[0]
    narrow.sum().backward()
    assert (narrow.dtype, layer.weight_hh_l0.grad.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(narrow.float(), layer(x)[0], atol=2e-2, rtol=0)


def test_wrong_lengths_raise_as_on_the_cpu():
    for lengths in ([1, 2], [2, 0], [2]):
        assert_raises_as_cpu(lambda x: rnn.pack_padded_sequence(x, lengths), torch.ones(2, 2))  # noqa: B023


@pytest.mark.usefixtures("unpadded")
def test_neither_launches_nor_programs_grow_with_the_length():
    def cost(length):
        x = torch.randn(length, 2, 4).tpu()
        with torch.tpu.capture_programs() as programs:
            layer(x)[0].sum().backward()
            layer.weight_hh_l0.grad.cpu()
        layer.zero_grad()
        return [(program.launches, program.stablehlo.count("\n")) for program in programs]

    layer = nn.LSTM(4, 8).tpu()
    assert cost(10) == cost(40)


class Recogniser(nn.Module):
    def __init__(self):
        super().__init__()
        self.window = nn.Buffer(torch.hann_window(32))
        self.lstm, self.head = nn.LSTM(17, 8, bidirectional=True), nn.Linear(16, 6)

    def forward(self, audio, samples, labels, counts):
        spectra = torch.stft(audio, 32, 16, window=self.window, return_complex=True)
        frames = samples // 16 + 1
        x = rnn.pack_padded_sequence(
            spectra.abs().log1p().permute(2, 0, 1), frames, enforce_sorted=False
        )
        scores = self.head(rnn.pad_packed_sequence(self.lstm(x)[0])[0]).log_softmax(2)
        return F.ctc_loss(scores, labels, frames, counts)


@pytest.mark.usefixtures("first_sizes")
def test_a_speech_model_on_random_lengths_follows_the_cpu_and_stops_compiling():
    def losses(model, device):
        draws, optimizer = torch.Generator().manual_seed(0), torch.optim.Adam(model.parameters())
        for step in range(80):
            if step == 50:
                torch.tpu.reset_stats()
            samples, counts = (
                torch.randint(*r, (4,), generator=draws) for r in ((560, 960), (3, 9))
            )
            audio = torch.randn(4, int(samples.max()), generator=draws)
            labels = torch.randint(1, 6, (4, int(counts.max())), generator=draws)
            optimizer.zero_grad()
            loss = model(audio.to(device), samples, labels.to(device), counts)
            loss.backward()
            optimizer.step()
            yield loss.item()

    model = Recogniser()
    ours = list(losses(copy.deepcopy(model).tpu(), "tpu"))
    assert torch.tpu.stats()["compiles"] == 0
    assert ours == pytest.approx(list(losses(model, "cpu")), rel=1e-4)
