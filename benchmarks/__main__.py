"""Time `tpu` against `cpu`, Inductor and JAX, and print the tables of docs/performance.md."""

import argparse
import multiprocessing
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from unittest import mock

import torch

from benchmarks import (
    estimates,
    everyday,
    long_contexts,
    ranks,
    recomputation,
    scaling,
    science,
    serving,
)
from benchmarks.contenders import (
    AS_CUDA,
    CAPTURED,
    COMPILED,
    EAGER,
    RIVALS,
    TWIN,
    UNQUANTISED,
    VLLM,
    Contender,
    contenders_for,
    lacking,
)
from benchmarks.starts import measure_starts
from benchmarks.tables import duration, header, row
from benchmarks.timing import Timing, measure
from benchmarks.workloads import GPT2, NARROW_ENCODER, NARROW_LLAMA, SMALL_GPT, WORKLOADS, Workload

# For each workload's name, the timing of each contender.
Results = dict[str, dict[str, Timing]]
RATIO_COLUMNS = "`tpu` over it", "Compiled or captured over it"


def in_new_process(function: Callable, *arguments: object):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def ratio(ours: Timing, theirs: Timing) -> str:
    low, middle, high = ours.over(theirs)
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"


def megabytes(count: int) -> str:
    return f"{count / 1e6:.0f} MB"


def ratios(timings: dict[str, Timing], rival: str) -> tuple[str, str]:
    """Return the cells of RATIO_COLUMNS."""
    other = timings.get(COMPILED) or timings.get(CAPTURED)
    return ratio(timings[EAGER], timings[rival]), ratio(other, timings[rival]) if other else ""


def times(workloads: list[Workload], rivals: list[str], platform: str) -> Results:
    header(
        "Workload",
        "Contender",
        "Time",
        *RATIO_COLUMNS,
        "Launches",
        "First round",
        "Start-up",
        "Peak",
    )
    results: Results = {}
    for workload in workloads:
        timings = measure(workload, contenders_for(workload, rivals, platform))
        for name, timing in timings.items():
            row(
                *(workload.name if name == EAGER else "", name, duration(timing.median)),
                *(ratios(timings, name) if name in [*rivals, UNQUANTISED] else ("", "")),
                f"{timing.launches:.3g}" if timing.launches else "",
                f"{timing.first:.2f} s",
                *(megabytes(timing.start_up_bytes), megabytes(timing.peak_bytes)),
            )
        results[workload.name] = timings
    return results


def headline(results: Results, rivals: list[str]) -> None:
    header("Headline", "Fastest rival", *RATIO_COLUMNS, "Peak of `tpu` over the twin's")
    for workload, timings in results.items():
        if medians := {rival: timings[rival].median for rival in rivals if rival in timings}:
            fastest, twin = min(medians, key=medians.__getitem__), timings.get(TWIN)
            peaks = f"{timings[EAGER].peak_bytes / twin.peak_bytes:.2f}" if twin else ""
            row(workload, fastest, *ratios(timings, fastest), peaks)


def estimates_for_tpu() -> None:
    header(f"On {estimates.TOPOLOGY}", "Cycles", "Twin's", "Ratio", "Peak HBM", "Twin's", "Ratio")
    for workload in (GPT2, SMALL_GPT):
        pair = [in_new_process(side, workload) for side in (estimates.ours, estimates.twins)]
        cycles, peaks = [e.launched_cycles for e in pair], [e.peak_hbm_bytes for e in pair]
        row(
            f"{workload.name}, by {pair[0].estimator}",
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


def tenfold() -> None:
    header("Cost", "Size", "First time", "Tenfold over it", "Later", "Tenfold over it")
    for name, (_, size) in everyday.COSTS.items():
        (first, best), (tenfold_first, tenfold_best) = (
            in_new_process(everyday.first_and_best_seconds, name, each)
            for each in (size, 10 * size)
        )
        cells = duration(first), f"{tenfold_first / first:.1f}", duration(best)
        row(name, f"{size:,}", *cells, f"{tenfold_best / best:.1f}")


def sparsity() -> None:
    header("On `tpu`", "Figure", "Against", "Its figure", "Ratio")
    for name, other, (ours, theirs) in [
        (
            f"`flex_attention`, window of {long_contexts.WINDOW}",
            "Causal attention",
            in_new_process(long_contexts.window_and_causal),
        ),
        (
            "`grouped_mm`, 64 groups",
            "8 groups",
            in_new_process(long_contexts.many_and_few_groups, 64, 8),
        ),
    ]:
        row(name, duration(ours.median), other, duration(theirs.median), ratio(ours, theirs))
    short, long = in_new_process(long_contexts.portable_peaks, (2048, 20480))
    cells = megabytes(long), "2,048 tokens", megabytes(short), f"{long / short:.1f}"
    row("Peak of portable attention, 20,480 tokens", *cells)


def first_steps(rivals: list[str], platform: str) -> None:
    header(
        *("First step", "Contender", "Cold", "Yardstick", "Cold over it"),
        *("Warm", "Warm over cold", "Compiles when warm"),
    )
    for workload, rival, step in [(SMALL_GPT, TWIN, "first"), (NARROW_LLAMA, "cpu", "steady")]:
        contenders = contenders_for(workload, [rival] * (rival in rivals), platform)
        starts = measure_starts(workload, contenders, settles=step == "steady")
        theirs = starts.pop(rival, None)
        for name, ours in starts.items():
            against = "", ""
            if theirs:
                yardstick = theirs.steady if step == "steady" else theirs.cold
                against = (
                    f"{step} step of {rival}, {duration(yardstick.median)}",
                    ratio(ours.cold, yardstick),
                )
            row(
                *(workload.name if name == EAGER else "", name, f"{ours.cold.median:.2f} s"),
                *against,
                *(f"{ours.warm.median:.2f} s", ratio(ours.warm, ours.cold), ours.warm.compiles),
            )


def unedited() -> None:
    header("Workload", "Under `torchtpu run`", "Renamed", "Ratio")
    # The difference is a few percent at most, so it takes many rounds to see.
    workload = replace(NARROW_LLAMA, rounds=300)
    timings = measure(workload, [Contender(EAGER, "tpu"), Contender(AS_CUDA, "cuda")])
    ours, renamed = timings[AS_CUDA], timings[EAGER]
    row(workload.name, duration(ours.median), duration(renamed.median), ratio(ours, renamed))


def recomputed() -> None:
    limit = in_new_process(recomputation.needed_bytes)
    header(f"Deep Llama in {megabytes(limit)}", "Batch", "A token", "Over the first", "Peak")
    timings = recomputation.time_tokens(limit)
    first = next(iter(timings.values()))
    for contender, timing in timings.items():
        cells = duration(timing.median), ratio(timing, first), megabytes(timing.peak_bytes)
        row(contender.name, contender.batch, *cells)


def factorisations() -> None:
    header("`tpu` over `cpu`", *science.MATRICES)
    pair = [Contender(EAGER, "tpu"), Contender("cpu", "cpu")]
    for op in science.FACTORISATIONS:
        cells = []
        for sizes, dtype in science.MATRICES.values():
            workload = science.Factorising(name=op, op=op, sizes=sizes, dtype=dtype)
            ours, theirs = measure(workload, pair).values()
            cells.append(f"{duration(ours.median)}, {ratio(ours, theirs)}")
        row(f"`{op}`", *cells)


def with_vllm() -> None:
    if not serving.VLLM_PYTHON.exists():
        print("\nvLLM is left out, since it needs the environment that `make bench` sets up.")
        return
    header("Server", "Time", "Against", "Its time", "Ratio")
    timings = measure(serving.SERVING, [*map(Contender, VLLM), Contender("cpu", "cpu")])
    usual, tenfold = VLLM
    for name, other in [(usual, "cpu"), (tenfold, usual)]:
        ours, theirs = timings[name], timings[other]
        row(name, duration(ours.median), other, duration(theirs.median), ratio(ours, theirs))


def two_ranks() -> None:
    header("GPT step on two ranks", "`tpu`", "`cpu` with Gloo", "Ratio")
    for style, timings in ranks.measure().items():
        ours, theirs = timings["tpu"], timings["cpu"]
        row(style, duration(ours.median), duration(theirs.median), ratio(ours, theirs))


def choose_rivals(named: str | None, platform: str) -> list[str]:
    """Return the rivals that were named, or else all of a backend's that this machine can run."""
    choices = {rival.lower(): rival for rival in RIVALS[platform]}
    if named is None:
        for rival in filter(lacking, choices.values()):
            print(f"{rival} is left out, since it needs {lacking(rival)}.")
        return [rival for rival in choices.values() if not lacking(rival)]
    names = dict.fromkeys(named.lower().replace(",", " ").split())
    for name in names:
        if name not in choices:
            raise ValueError(
                f"{name!r} is no rival here: choose from {', '.join(choices.values())}"
            )
        if need := lacking(choices[name]):
            raise ValueError(f"{choices[name]} needs {need}")
    return [choices[name] for name in names]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "-k",
        default="",
        help="a pattern for workloads, merged, unedited, recomputed, vLLM, DDP, starts, sparsity, "
        "factorisations, growth, tenfold or estimates",
    )
    parser.add_argument("--rivals", help="such as JAX,cpu,Inductor; default: all that can run")
    options, started = parser.parse_args(), time.perf_counter()
    is_chosen = re.compile(options.k).search
    os.environ.update(TORCH_TPU_FALLBACK="error", TORCH_TPU_CACHE_DIR="off", TORCH_TPU_PROGRESS="0")
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", HF_HUB_DISABLE_PROGRESS_BARS="1")
    platform = in_new_process(torch.tpu.get_device_properties).platform
    os.environ.update(JAX_PLATFORMS=platform, JAX_ENABLE_COMPILATION_CACHE="false")
    print(f"torch {torch.__version__}, backend {platform}")
    try:
        rivals = choose_rivals(options.rivals, platform)
    except ValueError as error:
        parser.error(str(error))

    workloads = [*[GPT2] * (platform != "cpu"), *WORKLOADS, *science.WORKLOADS]
    workloads += [*serving.WORKLOADS, *everyday.WORKLOADS]
    if chosen := [workload for workload in workloads if is_chosen(workload.name)]:
        headline(times(chosen, rivals, platform), rivals)
    if is_chosen("merged"):
        print("\nWith TORCH_TPU_MERGE=early, as a long run is by default:")
        with mock.patch.dict(os.environ, TORCH_TPU_MERGE="early"):
            times([NARROW_LLAMA, NARROW_ENCODER], ["cpu"], platform)
    if is_chosen("unedited") and platform == "cpu":
        unedited()
    if is_chosen("recomputed"):
        recomputed()
    if is_chosen("factorisations"):
        factorisations()
    if is_chosen("vLLM") and platform == "cpu":
        with_vllm()
    if is_chosen("DDP") and platform == "cpu":
        two_ranks()
    if is_chosen("starts"):
        first_steps(rivals, platform)
    if is_chosen("sparsity"):
        sparsity()
    if is_chosen("growth"):
        growth()
    if is_chosen("tenfold"):
        tenfold()
    if is_chosen("estimates"):
        estimates_for_tpu()
    print(f"\nThis took {time.perf_counter() - started:.0f} s.")


if __name__ == "__main__":
    main()
