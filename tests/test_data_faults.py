"""A fault in the data, such as a bad index, leaves tensors as the CPU would have."""

import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from parity import run_script


def on_tpu(*values):
    return torch.tensor(values).to("tpu")


def bad_row():
    return torch.ones(5, 2, device="tpu")[on_tpu(7)][0]


def test_what_depends_on_a_bad_index_raises_at_every_read():
    beside = on_tpu(1.0) + 1
    total = torch.zeros(2, device="tpu") + bad_row()
    for read in (total.cpu, total.cpu, total[0].item, lambda: (total * 0).sum().item()):
        with pytest.raises(IndexError, match="aten::index"):
            read()
        assert beside.item() == 2


@pytest.mark.parametrize("cuts", [False, True], ids=["one program", "a program each"])
def test_writes_before_a_failing_call_happen_and_none_after_it(cuts):
    added, zeroed, uploaded, patched = (torch.ones(3).to("tpu") for _ in range(4))
    with torch.tpu.set_eager_mode(torch.tpu.EagerMode(cuts)):
        for tensor in (added, zeroed, uploaded, patched):
            tensor.mul_(2)
        bad_row()
        added += 1
        zeroed.zero_()
        uploaded.copy_(torch.arange(3))
        patched[1] = 7
        between = torch.ones(3, device="tpu"), torch.ones(3).to("tpu")
    with pytest.raises(IndexError, match="aten::index"):
        added.cpu()
    assert [x.tolist() for x in (added, zeroed, uploaded, patched)] == [[2] * 3] * 4
    for tensor in between:
        with pytest.raises(IndexError, match="has no values"):
            tensor.cpu()
        added += tensor
        zeroed += 1
        with pytest.raises(IndexError, match="has no values"):
            torch.tpu.synchronize()
    assert added.add_(zeroed).tolist() == [4] * 3


@pytest.mark.parametrize("make", [torch.ones, torch.empty])
def test_a_buffer_survives_one_bad_row(make):
    buffer = make(4, 2, device="tpu")
    for row in (1, 0):
        buffer[row] = bad_row() * 2
        with pytest.raises(IndexError):
            buffer.sum().item()
        buffer[row] = 5
    assert buffer[:2].tolist() == [[5, 5]] * 2


def test_a_bad_first_batch_leaves_no_void_cast_in_autocasts_cache():
    model = torch.nn.Sequential(torch.nn.Embedding(5, 2), torch.nn.Linear(2, 1)).to("tpu")
    with torch.autocast("tpu"):
        with pytest.raises(IndexError):
            model(on_tpu(9)).item()
        assert model(on_tpu(1)).isfinite().item()


def test_a_failure_on_one_device_stops_the_writes_on_another():
    weight = torch.ones(2).to("tpu:1")
    with pytest.raises(IndexError):
        bad_row(), weight.add_(1), torch.tpu.synchronize()
    assert weight.tolist() == [1, 1]


@pytest.mark.usefixtures("unpadded")
def test_what_a_loop_keeps_for_checks_in_doubt_is_bounded():
    total, table = torch.zeros(1 << 24, device="tpu"), torch.ones(4).to("tpu")
    index = on_tpu(1.0)
    # What other tests have left in cycles must not be freed in the middle.
    gc.collect()
    torch.tpu.reset_peak_memory_stats()
    before = torch.tpu.memory_allocated()
    with torch.tpu.set_eager_mode(torch.tpu.EagerMode.DEFER_NEVER):
        for _ in range(12):
            total += table[index.long()]
    assert total[-1].item() == 12
    assert torch.tpu.max_memory_allocated() - before < 6 * total.nbytes
    assert torch.tpu.memory_allocated() == before


def test_overwriting_a_whole_tensor_gives_it_values_again():
    total = bad_row() + 1
    with pytest.raises(IndexError):
        total.cpu()
    total[0] = 5
    with pytest.raises(IndexError):
        total.cpu()
    assert total.zero_().tolist() == [0, 0]


def test_a_fault_follows_a_tensor_through_padding():
    for length in (5, 6, 7):
        rows = torch.ones(4, 2, device="tpu")[torch.full((length,), length - 3).to("tpu")]
        if length < 7:
            assert rows.sum().item() == 2 * length
            continue
        for read in (rows.cpu, lambda: rows.flip(0).cumsum(0).cpu()):  # noqa: B023
            with pytest.raises(IndexError):
                read()


@pytest.mark.parametrize(
    "write",
    [
        lambda x, index: x.index_put_([index], x.new_full((2,), 9)),
        lambda x, index: x.index_add_(0, index, x.new_ones(2)),
        lambda x, index: x.index_copy_(0, index, x.new_zeros(2)),
        lambda x, index: x.scatter_add_(0, index, x.new_ones(2)),
        lambda x, index: x[1:].index_fill_(0, index, 9),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_write_at_a_bad_index_changes_nothing(write, dtype):
    x = on_tpu(1, 2, 3).to(dtype)
    write(x, on_tpu(0, 3))
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        x.cpu()
    assert x.tolist() == [1, 2, 3]
    write(x, on_tpu(0, 1))
    assert x.tolist() != [1, 2, 3]


def test_a_division_by_zero_in_place_changes_nothing():
    x = on_tpu(6, 8).floor_divide_(on_tpu(2, 0))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        x.cpu()
    assert x.tolist() == [6, 8]


def test_a_fault_goes_to_the_thread_that_made_the_call():
    table = torch.arange(5.0).to("tpu")
    with ThreadPoolExecutor(1) as other:
        row = other.submit(lambda: table[on_tpu(9)]).result()
        assert (table + 1).sum().item() == 15
        with pytest.raises(IndexError):
            other.submit(torch.tpu.synchronize).result()
        assert other.submit(table.sum().item).result() == 10
    with pytest.raises(IndexError):
        row.item()


def test_another_thread_sees_no_write_that_came_after_a_failing_call():
    weight = on_tpu(1.0)
    bad_row()
    weight += 1
    with ThreadPoolExecutor(1) as other:
        assert other.submit(lambda: (weight * 3).item()).result() == 3
    weight += 1
    with pytest.raises(IndexError):
        torch.tpu.synchronize()
    assert weight.item() == 1


def test_a_loader_that_never_reads_is_told_of_its_bad_batch_and_goes_on():
    table, told, taken = torch.arange(5.0).to("tpu"), [], []

    def load(row):
        try:
            return table[on_tpu(row)]
        except IndexError:
            told.append(row)
            return table[on_tpu(row)]

    total = torch.zeros(1, device="tpu")
    with ThreadPoolExecutor(1) as loader:
        for row in (1, 9, 2, 3):
            total += loader.submit(load, row).result()
            with contextlib.suppress(IndexError):
                taken.append(total.item())
    assert (told, taken) == ([2], [1, 3, 6])


def test_a_fault_in_a_backward_pass_goes_to_the_thread_that_asked_for_it():
    x = on_tpu(1.0, 2.0).requires_grad_()
    x.register_hook(lambda grad: grad[on_tpu(0, 5)])
    x.sum().backward()
    with ThreadPoolExecutor(1) as other:
        other.submit(torch.tpu.synchronize).result()
    with pytest.raises(IndexError):
        torch.tpu.synchronize()


def test_only_a_fault_that_nobody_saw_is_reported_at_exit():
    result = run_script(
        """
        import contextlib, threading, torch
        table, index, rows = torch.ones(2, 2).to("tpu"), torch.tensor([5]).to("tpu"), []
        for lookup in (lambda: table[index], lambda: table.index_select(0, index)):
            thread = threading.Thread(target=lambda: rows.append(lookup()))
            thread.start()
            thread.join()
        with contextlib.suppress(IndexError):
            rows[0].cpu()
        """
    )
    assert "never read failed: aten::index_select" in result.stderr
    assert "aten::index:" not in result.stderr
    assert result.returncode == 1
