"""Run random programs and near copies of them on `tpu` against `cpu`."""

import argparse
import importlib
import logging
import os
import sys
import time
from pathlib import Path

import torch

from conformance.fuzz.script import script_of
from conformance.fuzz.shrinking import shrink
from conformance.fuzz.trial import sweep


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m conformance.fuzz", description=__doc__)
    add = parser.add_argument
    add("--seeds", type=int, default=100, help="how many seeds to run")
    add("--first", type=int, default=0, help="the first seed")
    add("-j", "--workers", type=int, default=os.cpu_count())
    add("--shrink", type=int, default=3, help="how many failures to shrink")
    add("--shrink-seconds", type=float, default=120, help="the time for shrinking each")
    add("--scripts", type=Path, default=Path("build/fuzz"), help="the folder for failures")
    options = parser.parse_args()
    if options.seeds < 1 or options.workers < 1:
        parser.error("--seeds and --workers must be at least 1")
    return options


def main() -> int:
    options = parse_arguments()
    os.environ["TORCH_TPU_CACHE_DIR"] = "off"
    torch.set_num_threads(1)
    # This takes seconds, and every forked process would otherwise do it again.
    importlib.import_module("torch._dynamo")
    # Some programs break Dynamo's graph on purpose, and its advice would bury the failures.
    logging.disable(logging.WARNING)
    started, programs, failed = time.monotonic(), 0, []
    for verdict in sweep(range(options.first, options.first + options.seeds), options.workers):
        programs += verdict.count
        if failure := verdict.failure:
            print(f"seed {verdict.seed}: {failure.mismatch.description}", flush=True)
            failed.append((verdict.seed, failure, verdict.earlier))
    seconds = time.monotonic() - started
    for index, (seed, failure, earlier) in enumerate(sorted(failed, key=lambda each: each[0])):
        note = "is not shrunk"
        if index < options.shrink:
            shrunk = shrink(failure, earlier, options.shrink_seconds)
            note = "is shrunk" if shrunk else "did not fail again in a fresh process"
            failure = shrunk or failure
        options.scripts.mkdir(parents=True, exist_ok=True)
        path = options.scripts / f"seed_{seed}.py"
        path.write_text(script_of(seed, failure))
        print(f"{path} {note}", flush=True)
    print(f"{options.seeds} seeds, {programs} programs, {len(failed)} failed, in {seconds:.0f} s")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
