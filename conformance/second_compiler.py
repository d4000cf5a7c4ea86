"""Have XLA's CUDA plugin compile our programs with no GPU, and report what it makes of them.

It is far newer than the CPU plugin, and is the nearest thing to a TPU's compiler that runs here.
The exit status is 1 if it refuses a program, or if a gather of FSDP2 runs beside no matmul.
"""

import argparse
import collections
import dataclasses
import functools
import json
import os
import re
import statistics
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from tqdm import tqdm

from conformance.__main__ import UNOPTIMISED
from conformance.programs.recording import Workload, programs_of
from conformance.programs.sized import LAYERS, LOOPS, STEADY_FSDP, in_steady_step
from conformance.programs.workloads import workloads
from torchtpu import tpu
from torchtpu._runtime import command

TARGETS = "tpu", "cuda"
# A copy of fewer elements costs less than starting its kernel.
LEAST_COPIED = 1 << 16
COMPARED_TEMPORARIES = 50
_compilers = threading.local()


@dataclasses.dataclass
class Compiled:
    workload: str
    target: str
    program: tpu.Program
    answer: dict[str, Any] = dataclasses.field(default_factory=dict)
    """What cmd/compileforgpu says of it."""

    @property
    def instructions(self) -> list[dict[str, Any]]:
        return self.answer.get("instructions") or []


def record(name: str, workload: Workload | None) -> list[Compiled]:
    """With no workload, the name is that of a sized loop."""
    found: list[Compiled] = []

    def observe(work: Workload) -> object:
        collectors = {target: command("begin_collecting") for target in TARGETS}
        results = None
        try:
            results = work()
        finally:
            # A workload may be run twice, and the last run counts.
            found[:] = [
                Compiled(name, target, tpu.Program(**program))
                for target, collector in collectors.items()
                for program in command("end_collecting", id=collector, platform=target)
            ]
        return results

    if workload:
        programs_of(functools.partial(observe, workload))
    else:
        in_steady_step(name, observe)
    # Only libtpu knows these calls.
    is_for_chips = re.compile("@tpu_custom_call|LuDecomposition").search
    return [each for each in found if not is_for_chips(each.program.stablehlo)]


def ask(compiler: list[str], program: tpu.Program) -> dict[str, Any]:
    """Each thread has a process of its own, and a crash costs one program."""
    if getattr(_compilers, "process", None) is None or _compilers.process.poll() is not None:
        quiet = {**os.environ, "TF_CPP_MIN_LOG_LEVEL": "3", "XLA_FLAGS": ""}
        _compilers.process = subprocess.Popen(
            compiler, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=quiet
        )
    print(json.dumps(dataclasses.asdict(program)), file=_compilers.process.stdin, flush=True)
    if line := _compilers.process.stdout.readline():
        return json.loads(line)
    return {"error": f"the compiler exited with status {_compilers.process.wait()}"}


def holds(instruction: dict[str, Any], *names: str) -> bool:
    return any(
        name in each for each in (instruction["opcode"], *instruction["holds"]) for name in names
    )


def report_overlap(step: list[Compiled]) -> bool:
    """A gather that the step's first matmul needs, or comes after, has none to run beside."""
    overlaps, matmuls = [], 0
    for compiled in step:
        before = []
        for each in compiled.instructions:
            before.append(matmuls)
            matmuls += holds(each, "dot", "$gemm", "$matmul")
            start = each["operands"][0] if each["opcode"].endswith("-done") else len(before) - 1
            is_gather = holds(compiled.instructions[start], "all-gather")
            if is_gather and matmuls and not each["opcode"].endswith("-start"):
                overlaps += [matmuls > before[start]] * compiled.program.launches
    print(
        f"{step[0].target}: {sum(overlaps)} of the {len(overlaps)} gathers after the first matmul "
        "of an FSDP2 step start before a matmul and end after it."
    )
    return len(overlaps) >= 2 * LAYERS - 2 and all(overlaps)


def report_copies(everything: list[Compiled]) -> None:
    copies: collections.Counter[str] = collections.Counter()
    for compiled in everything:
        donated = compiled.program.stablehlo.count("tf.aliasing_output")
        if compiled.instructions and compiled.answer["aliases"] < donated:
            print(f"{compiled.workload}: {donated - compiled.answer['aliases']} donations fail")
        for each in compiled.instructions:
            moves = {each["opcode"], *each["holds"]} - {"fusion", "parameter", "bitcast"}
            if moves == {"copy"} and each["elements"] >= LEAST_COPIED:
                source = compiled.instructions[each["operands"][0]]
                copies[f"{compiled.workload}, of {source['origin'] or source['opcode']}"] += 1
    print(f"{copies.total()} large arrays are copied as they are.")
    for where, count in copies.most_common(10):
        print(f"  {count} in {where}")


def without_fences(program: tpu.Program) -> tpu.Program:
    """A fence compares a value with the last parameter. XLA drops one that knows that to be NaN."""
    text = program.stablehlo
    last = re.findall(r"(%\w+): tensor<f32>", re.search(r"func\.func public @main.*", text)[0])[-1]
    head, main, body = re.split(r"(func\.func public @main.*\n)", text)
    nans = {last, *re.findall(rf'(%\w+) = "stablehlo\.convert"\({last}\)', body)}
    nans |= {
        name
        for name, source in re.findall(r'(%\w+) = "stablehlo\.broadcast_in_dim"\((%\w+)\)', body)
        if source in nans
    }

    def never(line: re.Match[str]) -> str:
        if line[2] not in nans:
            return line[0]
        return f"{line[1]} = stablehlo.constant dense<false> : {line[3]}"

    comparison = r'(%\w+) = "stablehlo\.compare"\(%\w+, (%\w+)\).* -> \((tensor<\S*>)\).*'
    return dataclasses.replace(program, stablehlo=head + main + re.sub(comparison, never, body))


def report_fences(fenced: list[Compiled], unfenced: list[dict[str, Any]]) -> None:
    def kernels(answers: list[dict[str, Any]]) -> int:
        instructions = (each for answer in answers for each in answer.get("instructions") or ())
        return sum(each["opcode"] in ("fusion", "custom-call") for each in instructions)

    counts = kernels([each.answer for each in fenced]), kernels(unfenced)
    print(f"{len(fenced)} programs have {counts[0]} kernels, and {counts[1]} without fences.")


def report_temporaries(everything: list[Compiled]) -> None:
    largest = sorted(everything, key=lambda each: -each.answer.get("temporaries", 0))
    ratios = [
        each.answer["modelled_temporaries"] / each.answer["temporaries"]
        for each in largest[:COMPARED_TEMPORARIES]
        if each.answer.get("temporaries")
    ]
    if len(ratios) > 1:
        low, middle, high = statistics.quantiles(ratios)
        print(
            f"On the {len(ratios)} programs with most temporaries, the cost model's are "
            f"{middle:.2f} times the compiler's ({low:.2f} to {high:.2f}). "
            f"Its upper estimate covers {sum(ratio >= 0.5 for ratio in ratios)} of them."
        )


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m conformance.second_compiler", description=__doc__
    )
    parser.add_argument("compiler", nargs=2, help="cmd/compileforgpu, and the folder that it takes")
    parser.add_argument("-k", type=re.compile, default="", help="a pattern for workloads' names")
    parser.add_argument("-j", "--workers", type=int, default=os.cpu_count())
    options = parser.parse_args()
    os.environ.update(TORCH_TPU_FALLBACK="warn", TORCH_TPU_CACHE_DIR="off", XLA_FLAGS=UNOPTIMISED)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    chosen = {
        name: run
        for name, run in (dict.fromkeys(LOOPS) | workloads()).items()
        if options.k.search(name)
    }
    if not chosen:
        sys.exit(f"No workload matches {options.k.pattern!r}.")
    everything = [
        each for name in tqdm(chosen, disable=None) for each in record(name, chosen[name])
    ]
    # Most programs are the same for both targets.
    distinct = {each.program.stablehlo: each for each in reversed(everything)}
    sized = [each for each in distinct.values() if each.workload in LOOPS and each.target == "tpu"]
    programs = [each.program for each in distinct.values()]
    programs += [without_fences(each.program) for each in sized]
    with ThreadPoolExecutor(options.workers) as threads:
        answers = threads.map(functools.partial(ask, options.compiler), programs)
        answers = list(tqdm(answers, total=len(programs), disable=None))
    by_text = dict(zip(distinct, answers, strict=False))
    for each in everything:
        each.answer = by_text[each.program.stablehlo]

    refused = [each for each in distinct.values() if each.answer["error"]]
    for each in refused:
        print(f"{each.workload}, for {each.target}: {' '.join(each.answer['error'].split())[:400]}")
    print(f"The compiler accepts {len(distinct) - len(refused)} of {len(distinct)} programs.")
    report_copies(list(distinct.values()))
    report_fences(sized, answers[len(distinct) :])
    report_temporaries([each for each in distinct.values() if each.target == "tpu"])
    overlaps = [
        report_overlap([e for e in everything if (e.workload, e.target) == (STEADY_FSDP, target)])
        for target in TARGETS * (STEADY_FSDP in chosen)
    ]
    return int(bool(refused) or not all(overlaps))


if __name__ == "__main__":
    sys.exit(main())
