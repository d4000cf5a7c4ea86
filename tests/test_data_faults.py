"""A fault in the data, such as a bad index, leaves nothing made up, and goes to its own thread."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from parity import run_script


def on_tpu(*values):
    return torch.tensor(values).to("tpu")


def bad_row():
    return torch.ones(5, 2, device="tpu")[on_tpu(7)][0]


def test_what_depends_on_a_bad_index_raises_at_every_read():
    total, beside = torch.zeros(2, device="tpu"), on_tpu(1.0)
    total += bad_row()
    beside += 1
    for read in (total.cpu, total.cpu, total[0].item, lambda: (total * 0).sum().item()):
        with pytest.raises(IndexError, match="aten::index"):
            read()
        assert beside.item() == 2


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


@pytest.mark.parametrize("wrap", [lambda f: f, torch.compile], ids=["eager", "compiled"])
def test_training_goes_on_after_a_bad_batch_as_on_the_cpu(wrap):
    def train(device, wrap):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Embedding(5, 4), torch.nn.Linear(4, 3)).to(device)
        optimizer, skipped = torch.optim.AdamW(model.parameters(), lr=0.1), []
        loss_of = wrap(lambda tokens, labels: F.cross_entropy(model(tokens), labels))
        for step, batch in enumerate([(1, 2), (9, 0), (2, 1), (3, 7), (4, 0)]):
            optimizer.zero_grad()
            try:
                loss_of(*torch.tensor(batch)[:, None].to(device)).backward()
                optimizer.step()
            except IndexError:
                skipped.append(step)
        return skipped, [weight.detach().cpu() for weight in model.parameters()]

    torch.testing.assert_close(train("tpu", wrap), train("cpu", lambda f: f))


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
