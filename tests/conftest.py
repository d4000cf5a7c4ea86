import os
from pathlib import Path

import pytest

# Set before the device starts: a test that needs a fallback says so, in a process of its own.
os.environ["TORCH_TPU_FALLBACK"] = "error"
os.environ["TORCH_TPU_CPU_DEVICES"] = "2"
# Tests count compiles, and must not write to the user's cache.
os.environ["TORCH_TPU_CACHE_DIR"] = "off"

import torch

from conformance.loops import plugin
from conformance.tpus import save_programs

# Once CUDA stands for the device it does so for good, so these tests get a process of their own.
collect_ignore = [] if "TORCH_TPU_AS_CUDA" in os.environ else ["as_cuda"]
# These have an environment of their own.
collect_ignore += ["with_vllm"]


def pytest_addoption(parser):
    parser.addoption("--save-programs", type=Path, help="keep programs, to compile them for TPUs")


@pytest.fixture(scope="session")
def stand_in_plugin(tmp_path_factory):
    source = Path(__file__).with_name("stand_in_plugin.c")
    return plugin.build(source, tmp_path_factory.mktemp("plugin"))


@pytest.fixture
def unpadded():
    """This is for a test that counts launches or bytes, which other tests' sizes could pad."""
    with torch.tpu.padding(torch.tpu.Padding.OFF):
        yield


@pytest.fixture
def first_sizes():
    """This is for a test of what a process does with the first sizes that it sees."""
    torch.tpu.reset_history()


@pytest.fixture(autouse=True)
def fresh_device(request):
    torch.manual_seed(0)
    torch.tpu.reset_stats()
    if folder := request.config.getoption("save_programs"):
        with torch.tpu.capture_programs() as programs:
            yield
        save_programs(programs, folder, request.node.name)
    else:
        yield
    # An error that a test left unread belongs to that test.
    torch.tpu.synchronize()
