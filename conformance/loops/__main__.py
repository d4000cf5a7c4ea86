"""Run training loops with injected failures on `tpu` against `cpu`."""

import argparse
import functools
import logging
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from tqdm import tqdm

from conformance.loops import plugin
from conformance.loops.lockstep import MismatchError
from conformance.loops.loop import BAD_DATA, DEVICE_FAULTS, Loop
from torchtpu import tpu


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m conformance.loops", description=__doc__)
    add, faults = parser.add_argument, BAD_DATA + DEVICE_FAULTS
    add("--seeds", type=int, default=100, help="how many seeds to run")
    add("--first", type=int, default=0, help="the first seed")
    add("--faults", nargs="+", choices=faults, default=faults, help="the kinds to inject")
    add("-j", "--workers", type=int, default=os.cpu_count())
    options = parser.parse_args()
    if options.seeds < 1 or options.workers < 1:
        parser.error("--seeds and --workers must be at least 1")
    return options


def try_seed(seed: int, faults: tuple[str, ...]) -> tuple[int, bool, str | None]:
    """Return how often `tpu` raised, whether it recomputed, and what went wrong, if anything."""
    torch.set_num_threads(1)
    # Dynamo's advice on the loops' graph breaks would bury the failures.
    logging.disable(logging.WARNING)
    loop, problem = Loop(seed, faults), None
    tpu.reset_stats()
    if seed % 4:
        # After many new programs a process runs op by op. Most seeds are to test whole programs.
        tpu.reset_history()
    try:
        loop.run()
    except MismatchError as error:
        problem = f"seed {seed}: {error}\n  {loop.habits}\n  {', '.join(loop.both.log)}"
    if loop.habits.compiles_optimizer:
        torch.compiler.reset()
    raised = sum(" raised " in line for line in loop.both.log)
    return raised, tpu.stats()["recomputed_bytes"] > 0, problem


def main() -> int:
    options, started = parse_arguments(), time.monotonic()
    raised = recomputed = failed = 0
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCH_TPU_BACKEND"] = plugin.build_refusing(Path(folder))
        os.environ["TORCH_TPU_CACHE_DIR"] = str(Path(folder, "cache"))
        os.environ["TORCH_TPU_MERGE"] = "early"
        seeds = range(options.first, options.first + options.seeds)
        attempt = functools.partial(try_seed, faults=tuple(options.faults))
        with ProcessPoolExecutor(options.workers, multiprocessing.get_context("fork")) as workers:
            outcomes = workers.map(attempt, seeds)
            for count, has_recomputed, problem in tqdm(
                outcomes, total=len(seeds), unit="seed", disable=None
            ):
                recomputed += has_recomputed
                raised, failed = raised + count, failed + (problem is not None)
                if problem:
                    print(problem, flush=True)
    seconds = time.monotonic() - started
    counts = (
        f"{options.seeds} seeds, {recomputed} recomputed, {raised} errors raised, {failed} failed"
    )
    print(f"{counts}, in {seconds:.0f} s")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
