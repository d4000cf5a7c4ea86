"""Copies that return before they are done, and the ways to offload that are built on them."""

import copy

import pytest
import torch
from torch import nn


def pinned(*size):
    return torch.zeros(size, pin_memory=True)


def test_an_upload_takes_its_source_as_it_was_at_the_call():
    source, uploads = pinned(1 << 16), []
    for value in range(4):
        uploads.append(source.fill_(value).to("tpu", non_blocking=True))
    del source
    assert [x.unique().tolist() for x in uploads] == [[0], [1], [2], [3]]


def test_a_download_into_pinned_memory_is_done_when_its_event_is():
    x, targets = torch.ones(8).to("tpu"), [pinned(8) for _ in range(3)]
    for target in targets:
        target.copy_(x.mul_(2), non_blocking=True)
    assert torch.tpu.stats()["host_reads"] == 0
    torch.tpu.current_stream().record_event().synchronize()
    assert [target[0].item() for target in targets] == [2, 4, 8]


def test_any_other_download_is_done_when_it_returns():
    x = torch.ones(2).to("tpu")
    assert (x + 1).to("cpu", non_blocking=True).tolist() == [2, 2]
    assert torch.zeros(2).copy_(x + 2, non_blocking=True).tolist() == [3, 3]


def test_an_upload_sees_the_download_before_it():
    x, buffer = torch.ones(4).to("tpu"), pinned(4)
    for _ in range(3):
        x = buffer.copy_(x * 3, non_blocking=True).to("tpu", non_blocking=True)
    assert x.tolist() == [27] * 4


def test_a_download_writes_to_no_memory_that_has_been_freed():
    x = torch.ones(1 << 12).to("tpu")
    pinned(1 << 12).copy_(x * 7, non_blocking=True)
    others = [pinned(1 << 12) for _ in range(8)]
    torch.tpu.synchronize()
    assert not torch.stack(others).any()


def test_the_event_of_a_download_that_failed_raises():
    table, target = torch.ones(2).to("tpu"), pinned(2)
    target.copy_(table[(table * 5).long()], non_blocking=True)
    with pytest.raises(IndexError):
        torch.tpu.current_stream().record_event().synchronize()
    assert target.copy_(table).tolist() == [1, 1]


@pytest.mark.parametrize("pin_memory", [False, True])
def test_activations_that_are_saved_on_the_cpu_give_its_gradients(pin_memory):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4)))
    ours = copy.deepcopy(model).to("tpu")
    for x in torch.randn(3, 5, 8):
        model(x).sum().backward()
        torch.tpu.reset_stats()
        with torch.autograd.graph.save_on_cpu(pin_memory, device_type="tpu"):
            loss = ours(x.to("tpu")).sum()
        assert (torch.tpu.stats()["host_reads"] == 0) == pin_memory
        loss.backward()
    gradients = [[weight.grad.cpu() for weight in each.parameters()] for each in (ours, model)]
    torch.testing.assert_close(*gradients)


def test_weights_that_accelerate_keeps_on_the_host_give_the_cpus_logits():
    import accelerate

    model, x = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))), torch.randn(2, 8)
    places = {"0": "tpu", "1": "cpu", "2": "cpu"}
    ours = accelerate.dispatch_model(copy.deepcopy(model), places)
    logits = ours(x.to("tpu"))
    assert torch.tpu.stats()["host_reads"] == 0
    torch.testing.assert_close(logits.cpu(), model(x))
