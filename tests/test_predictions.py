"""A call that keeps coming back is answered by the shim, exactly as Go would have answered it."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from parity import run_script

TIMES = 4


def predicted():
    return torch.tpu.stats()["predicted_ops"]


def settle(call):
    """Repeat a call until it is predicted."""
    before = predicted()
    for _ in range(TIMES):
        call()
    assert predicted() > before


def square(device):
    return torch.arange(16.0).view(4, 4).to(device)


NEAR_COPIES = {
    "a number": lambda x: torch.add(x[:2], x[2:], alpha=3),
    "an offset": lambda x: torch.add(x[1:3], x[2:], alpha=2),
    "a size": lambda x: torch.add(x[:1], x[2:], alpha=2),
    "a stride": lambda x: torch.add(x.t()[:2], x[2:], alpha=2),
    "a dtype": lambda x: torch.add(x[:2].view(torch.int32), x[2:], alpha=2),
    "the op": lambda x: torch.sub(x[:2], x[2:], alpha=2),
    "a negated view": lambda x: torch.add(torch._neg_view(x[:2]), x[2:], alpha=2),
    "a tensor on the CPU": lambda x: torch.add(x[:2], torch.tensor(5.0), alpha=2),
}


@pytest.mark.parametrize("difference", NEAR_COPIES)
def test_a_call_that_differs_in_one_thing_gets_its_own_answer(difference):
    x = square("tpu")
    settle(lambda: torch.add(x[:2], x[2:], alpha=2))
    expected = NEAR_COPIES[difference](square("cpu"))
    for _ in range(TIMES):
        torch.testing.assert_close(NEAR_COPIES[difference](x).cpu(), expected, check_stride=True)


def test_the_default_dtype_is_part_of_a_call():
    x = torch.arange(4).to("tpu")
    settle(x.sqrt)
    torch.set_default_dtype(torch.float64)
    try:
        torch.testing.assert_close(x.sqrt().cpu(), torch.arange(4).sqrt())
    finally:
        torch.set_default_dtype(torch.float32)


def test_predicted_draws_are_those_of_a_new_process():
    def draws():
        torch.manual_seed(3)
        return torch.stack([torch.rand(5, device="tpu") for _ in range(2 * TIMES)]).cpu()

    torch.tpu.reset_history()
    first, state = draws(), torch.tpu.get_rng_state()
    assert len(first.unique(dim=0)) == 2 * TIMES
    assert torch.equal(draws(), first)
    assert torch.equal(torch.tpu.get_rng_state(), state)
    assert predicted() > 2 * TIMES


def test_an_overlap_raises_at_its_call_although_the_sizes_were_predicted():
    x, y = torch.ones(8, device="tpu"), torch.ones(8, device="tpu")
    settle(lambda: x[:4].add_(y[2:6]))
    with pytest.raises(RuntimeError, match="single memory location"):
        x[:4].add_(x[2:6])
    assert x.tolist() == [1 + TIMES] * 4 + [1] * 4


def test_a_storage_that_has_shrunk_raises_at_its_call():
    x = torch.ones(8, device="tpu")
    settle(x.exp)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        x.exp()


def test_threads_that_repeat_one_call_keep_their_own_tensors():
    def count(start):
        x = torch.full((3,), float(start), device="tpu")
        for _ in range(500):
            x = x + 1
        return x.tolist()

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(count, range(3))) == [[500 + start] * 3 for start in range(3)]


def test_more_live_tensors_than_the_shim_has_handles_for():
    kept = [torch.empty(2, device="tpu") for _ in range(70_000)]
    for index in (0, 65_535, 65_536, 69_999):
        kept[index].fill_(index)
    assert [kept[i][1].item() for i in (0, 65_535, 65_536, 69_999)] == [0, 65_535, 65_536, 69_999]


def test_a_call_is_predicted_anew_after_history_is_reset():
    x = square("tpu")
    settle(x.neg)
    pending = x.neg()
    torch.tpu.reset_history()
    settle(x.neg)
    assert torch.equal(pending.cpu(), -square("cpu"))


def test_a_predicted_call_that_does_not_fit_raises_where_a_new_one_would():
    result = run_script(
        """
        import torch

        x = torch.ones(256, 256, device="tpu")
        for _ in range(3):
            kept = []
            try:
                while True:
                    kept.append(x @ x)
            except torch.OutOfMemoryError:
                print(len(kept), all(y[0, 0].item() == 256 for y in kept))
        """,
        TORCH_TPU_MEMORY_LIMIT="8MiB",
    )
    [(count, are_whole)] = {tuple(line.split()) for line in result.stdout.splitlines()}
    assert 16 < int(count) < 32
    assert are_whole == "True", result.stderr


def test_what_is_freed_while_python_is_idle_leaves_the_process():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    size = 1 << 28
    x = torch.ones(size // 4, device="tpu").add_(1)
    torch.tpu.synchronize()
    before, deadline = resident(), time.monotonic() + 60
    del x
    while resident() > before - size // 2:
        assert time.monotonic() < deadline
        time.sleep(0.01)
