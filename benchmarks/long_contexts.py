"""Whether the cost of attention and of experts follows the work that they have to do."""

import os
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.timing import Timing
from benchmarks.workloads import ATTENTION, with_gradients

WINDOW = 256
GROUPED_ROWS, GROUPED_WIDTH = 8192, 512


def in_turns(rounds: int, *functions: Callable[[], object]) -> list[Timing]:
    """Each function must wait for its own work. The first two turns warm up."""
    timings = [Timing() for _ in functions]
    for turn in range(2 + rounds):
        for timing, function in zip(timings, functions, strict=True):
            started = time.perf_counter()
            function()
            timing.rounds += [time.perf_counter() - started] * (turn >= 2)
    return timings


def window_and_causal() -> list[Timing]:
    inputs, length = ATTENTION.inputs("tpu"), ATTENTION.length
    mask = create_block_mask(
        lambda b, h, row, column: (column <= row) & (row - column < WINDOW),
        *(None, None, length, length, "tpu"),
    )
    flex = torch.compile(flex_attention)
    return in_turns(
        ATTENTION.rounds,
        lambda: with_gradients(flex(*inputs, block_mask=mask, enable_gqa=True), inputs),
        ATTENTION.start("tpu"),
    )


def many_and_few_groups(many: int, few: int) -> list[Timing]:
    torch.manual_seed(0)
    rows = torch.randn(GROUPED_ROWS, GROUPED_WIDTH).to("tpu")

    def multiplying(groups: int) -> Callable[[], None]:
        weights = torch.randn(groups, GROUPED_WIDTH, GROUPED_WIDTH).to("tpu")
        offsets = torch.randint(groups, (GROUPED_ROWS,)).bincount().cumsum(0).int().to("tpu")

        def multiply() -> None:
            _needed = F.grouped_mm(rows, weights, offs=offsets)
            torch.tpu.synchronize()

        return multiply

    return in_turns(30, multiplying(many), multiplying(few))


def portable_peaks(lengths: tuple[int, ...]) -> list[int]:
    """Return the peak of the device's memory at each length. The device must not have started."""
    os.environ["TORCH_TPU_KERNELS"] = "portable"
    peaks = []
    for length in lengths:
        torch.tpu.reset_peak_memory_stats()
        with torch.tpu.padding(torch.tpu.Padding.OFF):
            ATTENTION.at(length).start("tpu")()
        peaks.append(torch.tpu.max_memory_allocated())
    return peaks
