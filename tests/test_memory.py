"""Memory statistics, and the dry runs and estimates that say what a TPU would need."""

import gc

import pytest
import torch
from parity import run_script


# Padding counts as memory, and depends on the sizes that earlier tests gave the same ops.
@torch.tpu.padding(torch.tpu.Padding.OFF)
@pytest.mark.usefixtures("unpadded")
def test_statistics_follow_tensors_as_they_come_and_go():
    gc.collect()
    torch.tpu.reset_peak_memory_stats()
    before = torch.tpu.memory_allocated()
    x = torch.ones(1000, device="tpu")
    y = x + 1
    assert torch.tpu.memory_allocated() == torch.accelerator.memory_allocated() == before + 8000
    del x
    y.mul_(2)
    assert torch.tpu.memory_allocated() == before + 4000
    assert torch.tpu.memory_reserved() >= before + 4000
    assert torch.tpu.max_memory_allocated() == before + 8000
    torch.tpu.reset_peak_memory_stats()
    assert torch.tpu.max_memory_allocated() == before + 4000
    free, total = torch.tpu.mem_get_info()
    assert total - free == before + 4000


@pytest.mark.usefixtures("unpadded")
def test_a_dry_run_records_work_that_would_not_fit_and_compiles_nothing():
    kept = torch.ones(3).to("tpu")
    with torch.tpu.dry_run(), torch.tpu.capture_programs() as programs:
        huge = torch.ones(1 << 20, 1 << 20, device="tpu")
        total = (huge @ huge).sum() + kept.sum()
        assert total.item() == 0
    assert "mm" in programs[0].rules
    assert torch.tpu.stats()["compiles"] == 0
    assert kept.tolist() == [1, 1, 1]
    with pytest.raises(RuntimeError, match="dry run"):
        total.item()


@pytest.mark.usefixtures("unpadded")
def test_an_estimate_counts_every_launch_and_the_tensors_between_them():
    def estimate(steps):
        with torch.tpu.capture_programs() as programs:
            for _ in range(steps):
                (x @ x).sum().item()
        return torch.tpu.estimate(programs, "v6e:1x1")

    x = torch.ones(256, 256).to("tpu")
    once = estimate(1)
    held = torch.ones(1 << 20).to("tpu")
    thrice = estimate(3)
    assert thrice.launched_cycles == 3 * once.launched_cycles > 0
    assert thrice.peak_hbm_bytes == once.peak_hbm_bytes + held.nbytes


@pytest.mark.slow
def test_a_process_that_goes_through_thousands_of_programs_stops_growing():
    result = run_script(
        """
        import gc, pathlib, torch

        torch.use_deterministic_algorithms(True)
        ops, x = [torch.sin, torch.abs, torch.neg, torch.floor, torch.relu], torch.ones(4).to("tpu")
        for number in range(1, 3001):
            y = x
            for digit in range(5):
                y = ops[number // 5**digit % 5](y)
            y.cpu()
            if number % 1000 == 0:
                pages = pathlib.Path("/proc/self/statm").read_text().split()[1]
                print(torch.tpu.stats()["compiles"], int(pages) >> 8)
        """
    )
    compiles, second, _, third = map(int, result.stdout.split()[2:])
    assert compiles >= 2000
    assert third - second < 16, result.stdout
