"""Tensors that leave for another library, another process or another device."""

import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from parity import run_python
from torch import nn
from torch.testing import assert_close


@pytest.mark.usefixtures("unpadded")
def test_numpy_gets_the_tensors_own_memory_through_dlpack():
    x = torch.arange(12.0, device="tpu").view(3, 4)
    first, part = np.from_dlpack(x, copy=False), np.from_dlpack(x.T[1:, 1])
    assert (part.tolist(), np.shares_memory(first, part)) == ([5, 6, 7], True)
    assert torch.tpu.stats()["downloads"] == 0
    first[0, 0] = 100
    assert (x + 1)[0, 0].item() == 101
    assert not np.shares_memory(first, np.from_dlpack(x, copy=True))


@pytest.mark.usefixtures("unpadded")
def test_shared_memory_outlives_its_tensor_and_is_freed_with_the_array():
    before = torch.tpu.memory_allocated()
    x = torch.ones(1000, device="tpu")
    array = np.from_dlpack(x)
    assert x.mul_(3).sum().item() == 3000
    del x
    assert (array.sum(), torch.tpu.memory_allocated() - before) == (3000, 4000)
    del array
    assert torch.tpu.memory_allocated() == before


def test_indices_that_another_library_has_changed_are_checked_again():
    rows = torch.tensor([0, 1]).to("tpu")
    np.from_dlpack(rows)[1] = 9
    with pytest.raises(IndexError):
        torch.ones(2).to("tpu").index_select(0, rows).cpu()


@pytest.mark.parametrize("padding", ["AUTO", "FORCE"])
def test_an_array_and_its_tensor_stay_one_whatever_is_padded(padding):
    def run(device):
        seen = []
        tensors = [torch.ones(rows, 3).to(device) * 2 for rows in (5, 6, 7)]
        arrays = [np.from_dlpack(x, copy=False) for x in tensors]
        for step in range(9):
            x, array = tensors[step % 3], arrays[step % 3]
            earlier = x * 2, x.clone()
            array[1:] = step
            seen += [*earlier, x + 1]
            x[:, 1].add_(1)
            seen.append(torch.tensor(array))
        return [each.tolist() for each in seen]

    with torch.tpu.padding(torch.tpu.Padding[padding]):
        assert run("tpu") == run("cpu")


def test_ops_called_before_an_export_do_not_see_writes_through_it():
    x = torch.ones(4).to("tpu")
    doubled = x * 2
    np.from_dlpack(x)[:] = 5
    assert (doubled.tolist(), x.tolist()) == ([2] * 4, [5] * 4)


def test_a_tensor_that_was_never_written_is_shared_until_it_is_resized():
    x = torch.empty(2, 2, device="tpu")
    array = np.from_dlpack(x, copy=False)
    array[:] = 3
    assert x.sum().item() == 12
    x.copy_(torch.eye(2))
    assert array.tolist() == [[1, 0], [0, 1]]
    assert x.resize_(9).fill_(7).tolist() == [7] * 9


def test_a_replay_reads_and_writes_shared_memory():
    x, total = torch.zeros(3, device="tpu"), torch.zeros(3, device="tpu")
    given, summed = np.from_dlpack(x), np.from_dlpack(total)
    with torch.tpu.graph(graph := torch.tpu.TPUGraph()):
        total += x
    for step in range(1, 4):
        given[:] = step
        graph.replay()
    assert summed.tolist() == total.tolist() == [6] * 3


def test_a_write_that_fails_leaves_shared_memory_shared():
    x = torch.zeros(3, device="tpu")
    array = np.from_dlpack(x)
    with pytest.raises(IndexError):
        x.index_fill_(0, torch.tensor([3]).to("tpu"), 1).cpu()
    array[0] = 2
    assert x.tolist() == [2, 0, 0]


def test_from_dlpack_keeps_a_tensor_on_the_device_and_brings_an_array_to_it():
    x = torch.zeros(3, device="tpu")
    torch.from_dlpack(x).add_(1)
    torch.from_dlpack(torch.to_dlpack(x)).add_(1)
    torch.from_dlpack(x, copy=True).add_(1)
    assert (x.tolist(), torch.from_dlpack(x, device="cpu").is_cpu) == ([2, 2, 2], True)
    brought = torch.from_dlpack(np.arange(3.0), device="tpu")
    assert (brought.is_tpu, brought.tolist()) == (True, [0, 1, 2])
    with pytest.raises(BufferError, match="require gradient"):
        torch.from_dlpack(x.requires_grad_())


def test_views_that_are_sent_together_still_share_their_storage():
    x = nn.Parameter(torch.arange(6.0).to("tpu"))
    whole, part = pickle.loads(ForkingPickler.dumps((x, x.detach()[2::2])))
    part.zero_()
    assert (type(whole), whole.is_tpu, whole.tolist()) == (nn.Parameter, True, [0, 1, 0, 3, 0, 5])


def test_memory_that_other_processes_could_not_share_is_refused():
    x = torch.zeros(3, device="tpu")
    model = nn.Linear(2, 2).to("tpu")
    for share in (x.share_memory_, x.untyped_storage().share_memory_, model.share_memory):
        with pytest.raises(RuntimeError, match="another process would get a copy"):
            share()
    assert (x.is_shared(), x.cpu().share_memory_().is_shared()) == (False, True)


@pytest.mark.slow
def test_a_loaders_spawned_workers_may_make_tensors_on_the_device(tmp_path):
    (tmp_path / "load.py").write_text("""if True:
        import torch
        class Rows:
            __len__ = lambda self: 4
            __getitem__ = lambda self, index: torch.full((2,), index, device="tpu")
        if __name__ == "__main__":
            loader = torch.utils.data.DataLoader(
                Rows(), 2, num_workers=1, multiprocessing_context="spawn", timeout=120
            )
            print([(batch.is_tpu, batch.sum().item()) for batch in loader])
    """)
    result = run_python(tmp_path / "load.py")
    assert result.stdout == "[(True, 2), (True, 10)]\n", result.stderr


def written(storage):
    storage._write_file(file := io.BytesIO(), False, False, 1)
    return file.getvalue()


@pytest.mark.parametrize(
    "use",
    [
        lambda storage: storage.byteswap(torch.int16),
        lambda storage: storage.fill_(7).tolist(),
        lambda storage: storage.__setitem__(1, 9),
        lambda storage: (storage[2], storage[1:3].tolist()),
        lambda storage: copy.deepcopy(storage).tolist(),
        lambda storage: storage._set_from_file(
            io.BytesIO(b"\4" + bytes(7) + b"abcd"), None, False, 1
        ).tolist(),
        written,
    ],
)
def test_no_method_of_a_storage_reads_its_address(use):
    def outcome(device):
        storage = torch.arange(4, dtype=torch.uint8).to(device).untyped_storage()
        return use(storage), storage.tolist()

    assert outcome("tpu") == outcome("cpu")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: nn.DataParallel(model.to("tpu")),
        lambda model: nn.DataParallel(model).to("tpu"),
        lambda model: nn.DataParallel(model, [0]),
    ],
    ids=["moved before", "moved after", "one device"],
)
def test_data_parallel_gives_one_devices_results(wrap):
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh()), torch.randn(5, 3, requires_grad=True)
    parallel = wrap(copy.deepcopy(model))
    results = [
        [(y := each(x)), *torch.autograd.grad(y.square().sum(), [x, *each.parameters()])]
        for each in (parallel, model)
    ]
    assert results[0][0].device == torch.device("tpu", 0)
    assert_close(*results, check_device=False)
    with torch.no_grad():
        assert_close(parallel(x.to("tpu")).cpu(), results[1][0])


@pytest.mark.slow
def test_a_saved_tensor_opens_without_this_package(tmp_path):
    torch.save(torch.arange(3, device="tpu"), tmp_path / "x.pt")
    script = "import torch; print(torch.load('x.pt', map_location='cpu'), hasattr(torch, 'tpu'))"
    result = run_python("-c", script, cwd=tmp_path, TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    assert result.stdout == "tensor([0, 1, 2]) False\n", result.stderr


def test_safetensors_saves_from_the_device_and_loads_to_the_cpu(tmp_path):
    from safetensors import SafetensorError
    from safetensors.torch import load_file, save_file

    save_file({"x": torch.arange(3, device="tpu")}, tmp_path / "x")
    assert load_file(tmp_path / "x")["x"].tolist() == [0, 1, 2]
    with pytest.raises(SafetensorError, match="tpu"):
        load_file(tmp_path / "x", device="tpu")
