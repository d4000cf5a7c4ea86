"""Time `tpu` against `cpu` and hand-written JAX, and print the tables of docs/performance.md."""

import argparse
import importlib.util
import multiprocessing
import os
import re
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks import estimates, ranks, scaling, starts
from benchmarks.timing import CAPTURED, COMPILED, Timing, measure
from benchmarks.workloads import GPT2, SMALL_GPT, WORKLOADS, Workload


def in_new_process(function: Callable, *arguments: object):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.2f} us"


def ratio(ours: Timing, theirs: Timing) -> str:
    low, middle, high = ours.over(theirs)
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"


def times(workloads: list[Workload], rivals: list[str]) -> None:
    header(
        "Workload", "Contender", "Time", "`tpu` over it", "Compiled over it", "First round", "Peak"
    )
    for workload in workloads:
        ours = ["tpu", *[COMPILED] * workload.is_also_compiled]
        ours += [CAPTURED] * (workload.is_also_captured and hasattr(torch.tpu, "TPUGraph"))
        timings = measure(workload, [*ours, *(r for r in rivals if r != "JAX" or workload.twin)])
        for contender, timing in timings.items():
            row(
                *(workload.name if contender == "tpu" else "", contender, duration(timing.median)),
                *(
                    ratio(timings[name], timing) if name in ours and contender in rivals else ""
                    for name in ("tpu", COMPILED)
                ),
                *(f"{timing.first:.1f} s", f"{timing.peak_bytes / 1e6:.0f} MB"),
            )


def estimates_for_tpu() -> None:
    header(f"On {estimates.TOPOLOGY}", "Cycles", "Twin's", "Ratio", "Peak HBM", "Twin's", "Ratio")
    for workload in (GPT2, SMALL_GPT):
        pair = [in_new_process(side, workload) for side in (estimates.ours, estimates.twins)]
        cycles, peaks = [e.launched_cycles for e in pair], [e.peak_hbm_bytes for e in pair]
        row(
            workload.name,
            *(f"{count / 1e6:.2f} M" for count in cycles),
            f"{cycles[0] / cycles[1]:.2f}",
            *(f"{count / 1e6:,.0f} MB" for count in peaks),
            f"{peaks[0] / peaks[1]:.2f}",
        )


def growth() -> None:
    header("GPT layers", "Compile time of the first step")
    for layers in (4, 24):
        row(layers, f"{in_new_process(scaling.compile_seconds, layers):.1f} s")
    header("Ops with no read", "Time for each", "Host memory added")
    counts = (10_000, 100_000, 1_000_000)
    for ops, (seconds, added) in zip(
        counts, in_new_process(scaling.recording, counts), strict=True
    ):
        row(f"{ops:,}", duration(seconds / ops), f"{added / 1e6:.1f} MB")


def warm_starts() -> None:
    header("First GPT step", "Cold", "Warm", "Warm over cold", "Compiles when warm")
    for is_compiled in (False, True):
        cold, warm, compiles = Timing(), Timing(), 0
        for _ in range(5):
            with tempfile.TemporaryDirectory() as folder:
                first, second = (
                    in_new_process(starts.first_step, folder, is_compiled) for _ in "12"
                )
            assert first[2] == second[2], "the cache changed the loss"
            cold.rounds.append(first[0])
            warm.rounds.append(second[0])
            compiles += second[1]
        name = "`torch.compile`" if is_compiled else "Eager"
        row(name, f"{cold.median:.2f} s", f"{warm.median:.2f} s", ratio(warm, cold), compiles)


def two_ranks() -> None:
    header("GPT step", "One rank", "Each of two ranks", "Speed-up", "Over that of `cpu`")
    timings = ranks.measure_ddp()
    speed_ups = {
        device: Timing(rounds=[2 * a / b for a, b in zip(one.rounds, two.rounds, strict=True)])
        for device, (one, two) in timings.items()
    }
    for device, (one, two) in timings.items():
        over = ratio(speed_ups["tpu"], speed_ups["cpu"]) * (device == "tpu")
        row(
            device,
            duration(one.median),
            duration(two.median),
            f"{speed_ups[device].median:.2f}",
            over,
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "-k",
        default="",
        help='a regular expression for workloads, "DDP", "starts", "growth" and "estimates"',
    )
    is_chosen = re.compile(parser.parse_args().k).search
    os.environ.update(TORCH_TPU_FALLBACK="error", TORCH_TPU_CACHE_DIR="off")
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", HF_HUB_DISABLE_PROGRESS_BARS="1")
    platform = in_new_process(torch.tpu.get_device_properties).platform
    os.environ["JAX_PLATFORMS"] = platform
    print(f"torch {torch.__version__}, backend {platform}")

    workloads = WORKLOADS if platform == "cpu" else [GPT2, *WORKLOADS]
    # One process at a time may hold a TPU.
    rivals = {"cpu": ["JAX", "cpu"], "cuda": ["JAX", "cuda", "Inductor"], "tpu": ["cpu"]}[platform]
    rivals = [rival for rival in rivals if rival != "JAX" or importlib.util.find_spec("jax")]
    if chosen := [workload for workload in workloads if is_chosen(workload.name)]:
        times(chosen, rivals)
    if is_chosen("DDP") and platform == "cpu":
        two_ranks()
    if is_chosen("starts"):
        warm_starts()
    if is_chosen("growth"):
        growth()
    if is_chosen("estimates"):
        if importlib.util.find_spec("libtpu"):
            estimates_for_tpu()
        else:
            print("\nThe estimates for a TPU were not made: run `make libtpu` first.")


if __name__ == "__main__":
    main()
