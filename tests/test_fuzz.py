"""The fuzzer: a few seeds pass, and a fault that we plant is found and shrunk."""

import math
import re
import textwrap
from pathlib import Path

import pytest
import torch
from parity import run_script

from conformance.fuzz.copies import programs_of
from conformance.fuzz.drawing import rehearse
from conformance.fuzz.oracle import check
from conformance.fuzz.program import Input, Program, Step

# Like a cache whose key leaves out the order of operands, this has the n-th subtraction of a
# program take the order that it had in the first program.
FORGETFUL_SUBTRACTION = """
import sys
import torch

first_order = {}

def subtract(x, y, order):
    if x.device.type == "tpu" and not torch.is_tensor(y):
        body = sys._getframe(2)
        place = body.f_lineno - body.f_code.co_firstlineno
        order = first_order.setdefault((place, x.shape, x.dtype), order)
    return order(x, y)

torch.Tensor.__sub__ = lambda x, y: subtract(x, y, torch.sub)
torch.Tensor.__rsub__ = lambda x, y: subtract(x, y, torch.rsub)
"""


def program_of(values, *expressions):
    """Each expression takes the result of the one before it as {a}."""
    names = ["t0"] + [f"v{index}" for index in range(len(expressions))]
    steps = map(Step, names[1:], expressions, [{"a": name} for name in names])
    data = Input("t0", tuple(values), (len(values),), "float32")
    return Program((data,), tuple(steps), hidden=frozenset(names))


def test_a_few_seeds_pass_with_and_without_verifying(tmp_path):
    # One process serves both, since only its children start the device. Seed 9 compiles.
    result = run_script(f"""
        import os, sys
        from conformance.fuzz.__main__ import main
        sys.argv[1:] = "--first 8 --seeds 2 -j 1 --shrink 0 --scripts {tmp_path}".split()
        plain = main()
        os.environ["TORCH_TPU_VERIFY"] = "1"
        sys.exit(plain or main())
    """)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("2 seeds") == 2


@pytest.mark.slow
def test_a_fault_with_a_memory_is_found_and_shrunk_to_a_script(tmp_path):
    fuzz = f"""
        from conformance.fuzz import table
        from conformance.fuzz.__main__ import main
        table.FAMILIES = {{("{{x}} - {{y}}",): 1}}
        sys.argv[1:] = "--seeds 2 -j 1 --shrink 1 --scripts {tmp_path}".split()
        sys.exit(main())
    """
    result = run_script(FORGETFUL_SUBTRACTION + textwrap.dedent(fuzz))
    assert result.returncode == 1
    assert "is shrunk" in result.stdout, result.stdout + result.stderr
    [path] = re.findall("(.*) is shrunk", result.stdout)
    script = Path(path).read_text()
    # Two programs of one step each are left.
    assert script.count("def body") == 2
    assert script.count("        v") == 2
    again = run_script(FORGETFUL_SUBTRACTION + script)
    assert "AssertionError" in again.stderr


def test_a_seed_is_deterministic():
    def texts(seed):
        return [program.text("run") for program in programs_of(seed)]

    first = texts(1)
    torch.manual_seed(5)
    assert texts(2) != first
    assert texts(1) == first
    assert len(set(first)) == len(first)


@pytest.mark.parametrize(
    ("values", "right", "wrong", "kind"),
    [
        ([0.1], "{a} * 3", "({a} * 3).nextafter({a})", "value"),
        ([1.0], "{a}.exp()", "{a}.exp() * 1.00001", "value"),
        ([100.0], "{a}.exp().log()", "{a}.clone()", "value"),
        ([-200.0], "{a}.exp()", "{a}.exp() + 1e-30", "value"),
        ([0.0], "{a}.neg()", "{a}.clone()", "sign of zero"),
        ([math.nan], "{a}.clone()", "{a}.neg()", "bits"),
        ([1.0], "{a}.clone()", "{a}.double()", "layout"),
        ([1.0], "{a}.clone()", "{a}[5]", "raises IndexError"),
        ([1.0], "{a}[5]", "{a}.clone()", "exception"),
    ],
)
def test_the_oracle_sees_a_small_difference(values, right, wrong, kind):
    program = program_of(values, f"{wrong} if device == 'tpu' else {right}")
    assert check(program).kind == kind


def test_the_oracle_allows_rounding_however_far_it_is_amplified():
    off_by_a_place = "{a}.exp().nextafter({a}) if device == 'tpu' else {a}.exp()"
    assert check(program_of([1.0, 2.0], off_by_a_place, "({a} * 1e9).sin()", "{a} > 0")) is None


@pytest.mark.parametrize("undefined", ["{a}.int()", "{a}[:3:2].add_({a}[:1].expand(2))"])
def test_a_program_with_no_right_answer_is_not_used(undefined):
    assert rehearse(program_of([1.0, 1e20, 3.0], undefined)) is None
