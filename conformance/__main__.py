"""Run PyTorch's databases of ops, modules and optimizers on `tpu` against `cpu`.

The exit status is 1 if a score misses its target, or an entry does worse than in the baseline.
"""

import argparse
import dataclasses
import json
import os
import re
import shutil
import sys
from pathlib import Path

import torch
from torch.testing._internal.opinfo.core import OpInfo

from conformance import baseline
from conformance.check import check, dtype_of
from conformance.findings import findings_in
from conformance.report import meets_targets, summary, support_page
from conformance.results import PADDED, Result, saved_results
from conformance.suites import SUITES
from conformance.tpus import PROGRAMS, compile_saved_programs, save_programs
from conformance.workers import run_all

UNOPTIMISED = " --xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false"
IS_VERIFIED = os.environ.get("TORCH_TPU_VERIFY", "") not in ("", "0")

# A suite's name, one of its entries, and a dtype's name.
Job = tuple[str, OpInfo, str]


def suite_names(text: str) -> list[str]:
    if unknown := [name for name in text.split(",") if name not in SUITES]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(SUITES)}")
    return text.split(",")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m conformance", description=__doc__)
    add = parser.add_argument
    add(
        *("-s", "--suites"),
        type=suite_names,
        default=list(SUITES),
        help=f"with commas; default: {','.join(SUITES)}",
    )
    add("-k", "--entries", default=".*", help="a regular expression for whole entry names")
    add(
        *("-d", "--dtypes"),
        type=lambda text: text.split(","),
        help=f"with commas; after a dtype, {PADDED} forces padding on; default: each suite's own",
    )
    add("-n", "--max-samples", type=int, help="at most this many samples of each entry")
    add("-j", "--workers", type=int, default=os.cpu_count())
    add("--quick", action="store_true", help="turn LLVM's optimiser off, to compile faster")
    add("--timeout", type=int, default=600, help="seconds for one entry")
    add(
        "--results",
        type=Path,
        default=Path(f"build/conformance{'-verified' * IS_VERIFIED}.jsonl"),
        help="default: %(default)s; TORCH_TPU_VERIFY=1 has a file of its own",
    )
    add("--resume", action="store_true", help="keep the results so far, and run the rest")
    add("--retry", action="store_true", help="resume, and rerun entries that fail or fall back")
    add("--tpus", action="store_true", help="then compile every rule with libtpu")
    add("--table", type=Path, help="write the support table here, after a whole run")
    add("--baseline", type=Path, default=baseline.BASELINE, help="the entries known to fall short")
    add("--accept", action="store_true", help="update the baseline from this run's entries")
    options = parser.parse_args()
    if options.accept and options.max_samples:
        parser.error("--accept needs every sample, so leave out --max-samples")
    return options


def select(suites: list[str], pattern: str = ".*", dtypes: list[str] | None = None) -> list[Job]:
    return [
        (suite, op, dtype)
        for suite in suites
        for dtype in dtypes or SUITES[suite].dtypes
        for op in SUITES[suite].entries
        if re.fullmatch(pattern, op.full_name) and dtype_of(dtype) in op.supported_dtypes("cpu")
    ]


def key_of(job: Job) -> tuple[str, str]:
    return job[1].full_name, job[2]


def is_due(known: Result | None, options: argparse.Namespace) -> bool:
    """An earlier result stands only if it checked as much as this run would."""
    return (
        known is None
        or known.max_samples not in (None, options.max_samples)
        or known.verified != IS_VERIFIED
        or (options.tpus and not known.saved_programs)
        or (options.retry and bool(baseline.shortfalls(known)))
    )


def sweep(selected: list[Job], options: argparse.Namespace) -> list[Result]:
    resuming = options.resume or options.retry
    results = saved_results(options.results) if resuming else {}
    for dtype in {dtype for *_, dtype in selected} if options.tpus and not resuming else []:
        shutil.rmtree(PROGRAMS / dtype, ignore_errors=True)

    def run(job: Job) -> Result:
        _, op, dtype = job
        result, programs = check(op, dtype, options.max_samples)
        result.findings = findings_in(programs)
        if options.tpus:
            save_programs(programs, PROGRAMS / dtype, op.full_name)
        return result

    jobs = [job for job in selected if is_due(results.get(key_of(job)), options)]
    options.results.parent.mkdir(parents=True, exist_ok=True)
    with options.results.open("a" if resuming else "w", buffering=1) as log:
        for job, seconds, outcome in run_all(run, jobs, options.workers, options.timeout):
            result = results[key_of(job)] = dataclasses.replace(
                Result(*key_of(job), "error", outcome) if isinstance(outcome, str) else outcome,
                suite=job[0],
                seconds=round(seconds, 2),
                max_samples=options.max_samples,
                quick=options.quick,
                verified=IS_VERIFIED,
                saved_programs=options.tpus,
            )
            print(json.dumps(dataclasses.asdict(result)), file=log)
            if result.reason or result.fallbacks:
                fallbacks = f" [falls back: {' '.join(result.fallbacks)}]" * bool(result.fallbacks)
                print(result.outcome, *key_of(job), result.reason + fallbacks, flush=True)
    return [results[key_of(job)] for job in selected]


def main() -> int:
    options = parse_arguments()
    os.environ.update(TORCH_TPU_FALLBACK="warn", TORCH_TPU_CACHE_DIR="off")
    flags = os.environ.get("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = flags + UNOPTIMISED * options.quick
    torch.set_num_threads(1)
    if not (selected := select(options.suites, options.entries, options.dtypes)):
        sys.exit(f"No entry of {', '.join(options.suites)} matches {options.entries!r}.")
    results = sweep(selected, options)
    print(summary(results))
    # libtpu aborts on the flags of the CPU's compiler.
    os.environ["XLA_FLAGS"] = flags
    compiled = compile_saved_programs(options.workers, options.timeout) if options.tpus else None
    is_whole = set(map(key_of, selected)) == set(map(key_of, select(list(SUITES))))
    if options.table and is_whole and not options.max_samples:
        options.table.write_text(support_page(results, compiled))
    elif options.table:
        print(f"{options.table} was not written, since this run was not a whole one.")
    if options.accept:
        baseline.accept(results, options.baseline)
    for drop in (drops := baseline.drops(results, options.baseline)):
        print(f"Worse than the baseline: {drop}")
    fails_on_tpus = compiled and (compiled.failures or compiled.missed)
    return int(bool(drops or fails_on_tpus or not meets_targets(results)))


if __name__ == "__main__":
    sys.exit(main())
