"""Check that no registered op ends the process on `tpu`, unless it does on `cpu` too.

A kernel that PyTorch registers for every device may still read a tensor through its address, and
on `tpu` that address points nowhere. So each op is called with arguments that are made up from its
schema. It may return or raise. The exit status is 1 if one crashes or hangs.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map

from conformance.calls import LAYOUTS, Operand, UnknownTypeError, draw_call
from conformance.workers import run_all

# These ops need a process group, or reach beyond their arguments.
LEFT_OUT = re.compile(
    r"_?(c10d|dtensor|symm_mem|profiler|debug|torchtpu|coor|fsdp|_native|flex_gemm|inductor)|aten::(from_file|_print)"
)
# Given tensors that do not fit, these reach a CPU kernel that reads or writes out of bounds.
FAULTS_OF_THE_CPU = re.compile(r"aten::(_cholesky_solve_helper|miopen_batch_norm_backward)")
# The CPU is given this many calls of each layout. `tpu` gets the first few that the CPU accepts,
# and a few that it refuses for different reasons, since an address may be read before a check.
DRAWS = {"dense": 100, "coordinates": 6, "compressed": 6, "nested": 6}
TRIED = 3
# A call that ends the process on the CPU ends the search, so it starts again with other calls.
ROUNDS = 4


def op_names(pattern: str) -> list[str]:
    names = torch._C._dispatch_get_all_op_names()
    names = [n for n in names if not LEFT_OUT.match(n) and not FAULTS_OF_THE_CPU.match(n)]
    return sorted(name for name in names if re.fullmatch(pattern, name))


def op_named(name: str) -> OpOverload:
    namespace, _, rest = name.partition("::")
    family, _, overload = rest.partition(".")
    op: OpOverload = getattr(getattr(getattr(torch.ops, namespace), family), overload or "default")
    return op


def refusal(op: OpOverload, call: dict[str, Any], device_of: Callable[[int], str]) -> str | None:
    """Make a call, with each tensor on the device for its position, and return its error's gist."""
    positions = itertools.count()

    def placed(value: Any) -> Any:
        if isinstance(value, Operand):
            return value.on(device_of(next(positions)))
        return torch.device(device_of(0)) if isinstance(value, torch.device) else value

    try:
        op(**tree_map(placed, call))
    except Exception as error:
        return re.sub(r"[^a-z]", "", str(error))[:20]
    return None


def chosen_calls(op: OpOverload, round_: int) -> Iterator[tuple[dict[str, Any], bool]]:
    """Yield calls that the CPU survives, and whether it accepts each."""
    for layout in LAYOUTS:
        draws, most = DRAWS[layout], TRIED if layout == "dense" else 1
        accepted, refusals = 0, set()
        for number in range(round_ * draws, (round_ + 1) * draws):
            call = draw_call(op, number, layout)
            if (gist := refusal(op, call, lambda _: "cpu")) is None:
                accepted += 1
                yield call, True
            elif gist not in refusals and len(refusals) < 2 * most:
                refusals.add(gist)
                yield call, False
            if accepted == most:
                break


def try_on_tpu(op: OpOverload, call: dict[str, Any], mixes_devices: bool) -> None:
    refusal(op, call, lambda _: "tpu")
    # A kernel may check the device of one argument, and not of another.
    count = sum(isinstance(leaf, Operand) for leaf in tree_leaves(call))
    for alone in range(count if mixes_devices and count > 1 else 0):
        refusal(op, call, lambda position: "tpu" if position == alone else "cpu")  # noqa: B023


def sweep(names: list[str], workers: int, timeout: int) -> tuple[dict[str, str], int]:
    """Return what befell each op that ended its process, and how many had a call that is valid."""
    # A worker leaves the call that it is making on the device here, where it outlives a crash.
    last_calls = {name: multiprocessing.RawArray("c", 400) for name in names}

    def run(job: tuple[str, int]) -> bool:
        name, round_ = job
        warnings.simplefilter("ignore")
        try:
            calls = list(chosen_calls(op := op_named(name), round_))
        except UnknownTypeError:
            return False
        for call, is_accepted in calls:
            last_calls[name].value = str(call).encode()[:399]
            try_on_tpu(op, call, is_accepted)
        with contextlib.suppress(Exception):
            torch.tpu.synchronize()
        return any(is_accepted for _, is_accepted in calls)

    crashes, valid = {}, 0
    for round_ in range(ROUNDS):
        jobs, names = [(name, round_) for name in names], []
        for job, _, outcome in run_all(run, jobs, workers, timeout):
            if isinstance(outcome, str):
                # An earlier op's CPU kernel may have damaged the worker, so a new one tries again.
                last_calls[job[0]].value = b""
                [(_, _, outcome)] = run_all(run, [job], 1, timeout)
            if not isinstance(outcome, str):
                valid += outcome
            elif call := last_calls[job[0]].value.decode():
                crashes[job[0]] = f"{outcome}, given {call}"
            else:
                names.append(job[0])
    return crashes, valid


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m conformance.crashes", description=__doc__)
    parser.add_argument("-k", "--ops", default=".*", help="a regular expression, as aten::add.*")
    parser.add_argument("-j", "--workers", type=int, default=os.cpu_count())
    parser.add_argument("--timeout", type=int, default=120, help="seconds for one op")
    options = parser.parse_args()
    os.environ.update(TORCH_TPU_FALLBACK="warn", TORCH_TPU_CACHE_DIR="off")
    torch.set_num_threads(1)
    if not (names := op_names(options.ops)):
        sys.exit(f"No op matches {options.ops!r}.")
    crashes, valid = sweep(names, options.workers, options.timeout)
    for name, what in crashes.items():
        print(f"{name}: {what}")
    print(f"Of {len(names)} ops, {valid} got a valid call, and {len(crashes)} ended the process.")
    return int(bool(crashes))


if __name__ == "__main__":
    sys.exit(main())
