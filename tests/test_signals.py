"""Signals arrive at any moment. They must neither damage the process nor change later answers."""

import pytest
from parity import run_script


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
