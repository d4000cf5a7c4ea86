"""Signals arrive at any moment. They must neither damage the process nor change later answers."""

import itertools
import signal
import sys
from unittest import mock

import pytest
import torch
from parity import run_script
from torch._decomp import decomposition_table

NAMES = itertools.count()


@pytest.mark.parametrize("timer", ["PROF", "VIRTUAL"])
def test_a_cpu_time_timer_leaves_the_heap_whole(timer):
    # Between them, these matmuls reach the kernels for AVX2 and AVX-512 that move their stack.
    result = run_script(
        f"""
        import signal, torch
        sizes = [(60, 300, 60), (48, 400, 24), (128, 512, 128), (300, 300, 300)]
        pairs = [(torch.ones(m, k).to("tpu"), torch.ones(k, n).to("tpu")) for m, k, n in sizes]
        def check():
            totals = [(left @ right).mean() for left, right in pairs]
            assert torch.stack(totals).round().tolist() == [300, 400, 512, 300]
        check()
        ticks = []
        for number in (signal.SIGPROF, signal.SIGVTALRM):
            signal.signal(number, lambda *_: ticks.append(1))
        signal.setitimer(signal.ITIMER_{timer}, 0.001, 0.001)
        while len(ticks) < 300:
            check()
        signal.setitimer(signal.ITIMER_{timer}, 0)
        """
    )
    assert result.returncode == 0, result.stderr


@pytest.fixture
def handle():
    before = signal.getsignal(signal.SIGUSR1)
    yield lambda handler: signal.signal(signal.SIGUSR1, handler)
    signal.signal(signal.SIGUSR1, before)


@pytest.fixture
def doubled():
    """An op whose decomposition first runs whatever is in its list of events."""
    events = []

    def decomposition(x):
        while events:
            events.pop()()
        return x * 2

    name = f"doubled_{next(NAMES)}"
    with torch.library._scoped_library("signals", "FRAGMENT") as library:
        library.define(f"{name}(Tensor x) -> Tensor")
        op = getattr(torch.ops.signals, name).default
        with mock.patch.dict(decomposition_table, {op: decomposition}):
            yield op, events


def send():
    signal.raise_signal(signal.SIGUSR1)


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError, ValueError])
def test_a_handler_that_raises_during_a_trace_changes_no_later_call(handle, doubled, error):
    op, events = doubled
    handler = mock.Mock(side_effect=error)
    handle(handler)
    events.append(send)
    with pytest.raises(error):
        op(torch.ones(2, device="tpu"))
    assert op(torch.ones(2, device="tpu")).tolist() == [2, 2]
    assert signal.getsignal(signal.SIGUSR1) is handler


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError, RecursionError])
def test_a_passing_failure_of_a_trace_is_not_remembered(doubled, error):
    op, events = doubled
    events.append(mock.Mock(side_effect=error))
    with pytest.raises(error):
        op(torch.ones(2, device="tpu"))
    assert op(torch.ones(2, device="tpu")).tolist() == [2, 2]


def test_a_handler_can_use_tensors_during_a_trace(handle, doubled):
    op, events = doubled
    loss, seen = torch.ones(3, device="tpu"), []
    handle(lambda *_: seen.append((loss.clone() + torch.ones(3, device="tpu")).sum().item()))
    events.append(send)
    assert op(loss).tolist() == [2, 2, 2]
    assert seen == [6]


def test_ctrl_c_in_the_first_call_of_a_compiled_function_spoils_no_later_call(handle):
    def send_in_the_graph(frame, event, _):
        if event == "call" and frame.f_code.co_qualname == "_Segment.trace":
            sys.setprofile(None)
            send()

    function, x = torch.compile(lambda x: x * 2 + 1), torch.ones(2, device="tpu")
    handle(signal.default_int_handler)
    sys.setprofile(send_in_the_graph)
    try:
        with pytest.raises(KeyboardInterrupt):
            function(x)
    finally:
        sys.setprofile(None)
    assert function(x).tolist() == [3, 3]
