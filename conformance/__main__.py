"""Run PyTorch's OpInfo database on `tpu` against `cpu`."""

import argparse
import dataclasses
import json
import os
import re
import shutil
import sys
from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import op_db

from conformance.check import PADDED, Result, check, dtype_of
from conformance.report import meets_targets, summary, support_page
from conformance.tpus import PROGRAMS, compile_saved_programs, save_programs
from conformance.workers import run_all

DTYPES = ["float32", "int64", "bool", "bfloat16", "float32" + PADDED]
UNOPTIMISED = " --xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false"


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m conformance", description=__doc__)
    add = parser.add_argument
    add("-k", "--entries", default=".*", help="a regular expression for whole entry names")
    add(
        *("-d", "--dtypes"),
        type=lambda text: text.split(","),
        default=DTYPES,
        help=f"with commas; after a dtype, {PADDED} forces padding on",
    )
    add("-n", "--max-samples", type=int, help="at most this many samples of each entry")
    add("-j", "--workers", type=int, default=os.cpu_count())
    add("--quick", action="store_true", help="turn LLVM's optimiser off, to compile faster")
    add("--timeout", type=int, default=600, help="seconds for one entry")
    add("--results", type=Path, default=Path("build/conformance.jsonl"))
    add("--resume", action="store_true", help="keep the results so far, and run the rest")
    add("--retry", action="store_true", help="resume, and rerun entries that fail or fall back")
    add("--tpus", action="store_true", help="then compile every rule with libtpu")
    add("--table", type=Path, help="write the support table here, after a whole run")
    return parser.parse_args()


def saved_results(path):
    lines = path.read_text().splitlines() if path.exists() else []
    return {(r.entry, r.dtype): r for r in (Result(**json.loads(line)) for line in lines)}


def main():
    options = parse_arguments()
    os.environ.update(TORCH_TPU_FALLBACK="warn", TORCH_TPU_CACHE_DIR="off")
    flags = os.environ.get("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = flags + UNOPTIMISED * options.quick
    torch.set_num_threads(1)
    selected = [
        (op, dtype)
        for dtype in options.dtypes
        for op in op_db
        if re.fullmatch(options.entries, op.full_name)
        and dtype_of(dtype) in op.supported_dtypes("cpu")
    ]
    resuming = options.resume or options.retry
    results = saved_results(options.results) if resuming else {}
    for dtype in options.dtypes if options.tpus and not resuming else []:
        shutil.rmtree(PROGRAMS / dtype, ignore_errors=True)

    def is_due(op, dtype):
        known = results.get((op.full_name, dtype))
        return not known or (options.retry and (known.outcome != "pass" or known.fallbacks))

    def run(job):
        op, dtype = job
        result, programs = check(op, dtype, options.max_samples)
        if options.tpus:
            save_programs(programs, PROGRAMS / dtype, op.full_name)
        return result

    jobs = [job for job in selected if is_due(*job)]
    options.results.parent.mkdir(parents=True, exist_ok=True)
    with options.results.open("a" if resuming else "w", buffering=1) as log:
        for (op, dtype), seconds, result in run_all(run, jobs, options.workers, options.timeout):
            if isinstance(result, str):
                result = Result(op.full_name, dtype, "error", result)
            result.seconds = round(seconds, 2)
            results[op.full_name, dtype] = result
            print(json.dumps(dataclasses.asdict(result)), file=log)
            if result.reason or result.fallbacks:
                fallbacks = f" [falls back: {' '.join(result.fallbacks)}]" * bool(result.fallbacks)
                print(
                    f"{result.outcome} {op.full_name} {dtype} {result.reason}{fallbacks}",
                    flush=True,
                )

    chosen = [results[op.full_name, dtype] for op, dtype in selected]
    print(summary(chosen))
    # libtpu aborts on the flags of the CPU's compiler.
    os.environ["XLA_FLAGS"] = flags
    compiled = compile_saved_programs(options.workers, options.timeout) if options.tpus else None
    is_whole = options.entries == ".*" and options.dtypes == DTYPES and not options.max_samples
    if options.table and is_whole:
        options.table.write_text(support_page(chosen, compiled, options.quick))
    return int(
        not meets_targets(chosen) or bool(compiled and (compiled.failures or compiled.missed))
    )


if __name__ == "__main__":
    sys.exit(main())
