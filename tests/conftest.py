import os

import pytest

# Set before the device starts: a test that needs a fallback says so, in a process of its own.
os.environ["TORCH_TPU_FALLBACK"] = "error"
os.environ["TORCH_TPU_CPU_DEVICES"] = "2"

import torch


@pytest.fixture(autouse=True)
def fresh_device():
    torch.manual_seed(0)
    torch.tpu.reset_stats()
    yield
    # An error that a test left unread belongs to that test.
    torch.tpu.synchronize()
