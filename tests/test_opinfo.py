"""A fixed sample of the conformance suite, and proof that the suite can fail."""

import copy
import json
import os
import re
import subprocess
import sys
import time
import warnings

import pytest
import torch
from parity import run_script
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import SampleInput

from conformance import baseline
from conformance.check import check
from conformance.report import meets_targets, support_page
from conformance.results import Result
from conformance.selections import SELECTIONS
from conformance.suites.entry import entry
from conformance.workers import run_all


def sweep(folder, names, *options):
    """Run some entries, and return the exit status and every row of the results."""
    results = folder / "results.jsonl"
    options = ["-k", "|".join(map(re.escape, names)), "--results", results, *options]
    status = subprocess.run([sys.executable, "-m", "conformance", *options], check=False).returncode
    return status, [json.loads(line) for line in results.read_text().splitlines()]


@pytest.mark.parametrize("selection", SELECTIONS.values(), ids=list(SELECTIONS))
def test_a_sample_of_entries_passes_with_no_fallback(selection, tmp_path):
    names, options = selection.entries, [f"-n{selection.max_samples}"]
    if selection.dtypes:
        options.append(f"-d{','.join(selection.dtypes)}")
    status, rows = sweep(tmp_path, names, *options)
    assert {row["entry"] for row in rows} == set(names)
    # How the CPU rounds a bfloat16 convolution depends on the processor. The exit status shows
    # that an entry which differs by rounding is one that the baseline lists.
    short = [r for r in rows if r["outcome"] != "pass" or r["fallbacks"] or not r["cases"]]
    assert [r for r in short if baseline.shortfalls(Result(**r)) != ["rounding"]] == []
    assert status == 0


def test_a_resumed_run_repeats_only_sampled_entries_and_fails_on_a_drop(tmp_path):
    done = [
        Result("sin", "float32", cases=1, fallbacks=["aten::sin"]),
        Result("cos", "float32", cases=1, max_samples=1),
    ]
    (tmp_path / "results.jsonl").write_text("".join(json.dumps(vars(r)) + "\n" for r in done))
    status, rows = sweep(tmp_path, ["sin", "cos"], "-dfloat32", "--resume")
    assert (status, [row["entry"] for row in rows]) == (1, ["sin", "cos", "cos"])


def test_one_entry_that_does_worse_is_a_drop_until_it_is_accepted(tmp_path):
    (path := tmp_path / "baseline.json").write_text('{"a bool": ["rounding"]}')
    results = [
        Result("a", "bool", "rounding", fallbacks=["aten::a"]),
        Result("b", "bool", "absent"),
        Result("c", "bool"),
    ]
    assert baseline.drops(results, path) == ["a bool: fallback", "b bool: absent"]
    baseline.accept(results, path)
    assert baseline.drops(results, path) == []


def test_the_page_has_a_row_for_each_suite_and_claims_no_tpu():
    results = [
        Result("sin", "float32", cases=2),
        Result("optim.X", "float32", cases=1, fallbacks=["aten::x"], suite="optimizers"),
        Result("none", "float32", "absent", "no samples"),
    ]
    page = support_page(results, None)
    assert "| ops | float32 | 1 | 2 | 1 (100.0%) | 1 (100.0%) |" in page
    assert "| optimizers | float32 | 1 | 1 | 1 (100.0%) | 0 (0.0%) |" in page
    assert "| `none` | float32 | `no samples` |" in page
    assert "No program of this run was compiled for a TPU" in page


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda y: y + 1e-3, "values: tpu is 0.001 from float64"),
        (lambda y: y.double(), "layout"),
        (lambda y: torch.stack([y, y], -1)[..., 0], "layout"),
        (lambda y: 2 * y - y.detach(), "gradients"),
    ],
)
def test_a_fault_on_the_device_is_noticed(fault, reason):
    sine = copy.copy(next(op for op in op_db if op.full_name == "sin"))
    sine.op = lambda x, **out: fault(x.sin()) if x.is_tpu else x.sin()
    result, _ = check(sine, "float32")
    assert (result.outcome, reason in result.reason) == ("wrong", True)


def check_pair(on_cpu, on_tpu, has_out=False):
    """Check an entry that is one function on the CPU and another on the device."""

    def function(x, **out):
        return (on_tpu if x.is_tpu else on_cpu)(x, **out)

    def samples(dtype, requires_grad):
        return [SampleInput(torch.ones(size)) for size in (2, 3)]

    return check(entry("made up", function, samples, has_out=has_out), "float32")[0]


def doubled(x):
    x.mul_(2)


def doubled_unannounced(x):
    x.data.mul_(2)


def doubled_even_for_inference(x):
    with torch.inference_mode(x.is_inference() or torch.is_inference_mode_enabled()):
        x.mul_(2)


def negated_into(x, out=None):
    """Resizing advances the version of an `out`, but nothing does for one that fits."""
    if out is None or out.shape != x.shape:
        return torch.neg(x, out=out)
    return out.data.copy_(-x)


@pytest.mark.parametrize(
    ("on_cpu", "on_tpu", "reason"),
    [
        (doubled, doubled_unannounced, "versions advance for tensors [], not [0]"),
        (torch.neg, lambda x: -x.add_(0), "versions advance for tensors [0], not []"),
        (torch.neg, negated_into, "out=: versions advance for tensors [], not [1]"),
        (doubled, doubled_even_for_inference, "for inference: raises nothing, not RuntimeError"),
        (doubled_even_for_inference, doubled, "for inference: raises RuntimeError"),
    ],
)
def test_a_write_that_is_tracked_differently_is_noticed(on_cpu, on_tpu, reason):
    result = check_pair(on_cpu, on_tpu, has_out=on_tpu is negated_into)
    assert result.outcome == "wrong"
    assert reason in result.reason


def negated_densely(x, out=None):
    if out is not None and out.numel() > 0:
        out.as_strided(x.shape, [1]).fill_(0)
    return torch.neg(x, out=out)


def negated_quietly(x, out=None):
    if out is not None and out.shape != x.shape:
        out.resize_(x.shape)
    return torch.neg(x, out=out)


def negated_into_anything(x, out=None):
    if out is None or out.dtype == x.dtype:
        return torch.neg(x, out=out)
    return out


def negated_with_a_warning(x):
    warnings.warn("going away", stacklevel=1)
    return -x


def negated_unless_deterministic(x):
    assert not torch.are_deterministic_algorithms_enabled()
    return -x


@pytest.mark.parametrize(
    ("on_cpu", "on_tpu", "reason"),
    [
        (torch.neg, negated_densely, "strided out=: around out"),
        (torch.neg, negated_quietly, "reshaped out=: warns [], not ['An output with one"),
        (torch.neg, negated_into_anything, "out= of integers: raises nothing, not RuntimeError"),
        (negated_with_a_warning, torch.neg, "warns [], not ['going away']"),
        (negated_unless_deterministic, torch.neg, "deterministic mode: raises nothing"),
    ],
)
def test_a_difference_beside_the_values_is_noticed(on_cpu, on_tpu, reason):
    result = check_pair(on_cpu, on_tpu, has_out=on_cpu is torch.neg)
    assert result.outcome == "wrong"
    assert reason in result.reason


def test_new_memory_that_is_not_filled_is_noticed():
    empty = copy.copy(next(op for op in op_db if op.full_name == "empty_like"))
    empty.op = lambda x, **options: (torch.zeros_like if x.is_tpu else torch.empty_like)(
        x, **options
    )
    result, _ = check(empty, "float32", max_samples=1)
    assert (result.outcome, "deterministic mode" in result.reason) == ("wrong", True)


def test_a_number_that_only_the_cpu_refuses_is_noticed():
    def drawn(x, rate):
        return x.clone().bernoulli_(1.0 if x.is_tpu else rate)

    made_up = entry("made up", drawn, lambda *_: [SampleInput(torch.ones(2), 1.0)])
    assert "-1.5 as argument 1: raises nothing" in check(made_up, "float32")[0].reason


@pytest.mark.slow
def test_an_op_that_ends_the_process_only_on_tpu_is_noticed():
    script = """
        import os, sys, torch
        from conformance import crashes
        library = torch.library.Library("made_up", "DEF")
        for name, dies_on in [("on_tpu", ["tpu"]), ("on_both", ["tpu", "cpu"]), ("never", [])]:
            def kernel(x, dies_on=dies_on):
                return os._exit(1) if x.device.type in dies_on else x.clone()
            library.define(f"{name}(Tensor x) -> Tensor")
            library.impl(name, kernel, "CompositeImplicitAutograd")
        sys.argv[1:] = ["-k", "made_up::.*|aten::(fbgemm|_nested_tensor_from_tensor).*", "-j1"]
        sys.exit(crashes.main())
    """
    result = run_script(script)
    *crashed, _ = result.stdout.splitlines()
    assert (result.returncode, [line.split(": ")[0] for line in crashed]) == (
        1,
        ["made_up::on_tpu"],
    )


def refusing_three(kind):
    def function(x):
        if len(x) == 3:
            raise kind
        return -x

    return function


@pytest.mark.parametrize(
    ("on_cpu", "on_tpu", "expected"),
    [
        (refusing_three(ValueError), torch.neg, ("wrong", 0, 0)),
        (refusing_three(ValueError), refusing_three(IndexError), ("wrong", 0, 0)),
        (refusing_three(ValueError), refusing_three(ValueError), ("pass", 3, 0)),
        (refusing_three(NotImplementedError), torch.neg, ("pass", 0, 3)),
    ],
)
def test_a_sample_that_the_cpu_refuses_is_accounted_for(on_cpu, on_tpu, expected):
    result = check_pair(on_cpu, on_tpu)
    assert (result.outcome, result.refused, result.without_reference) == expected


def test_an_entry_with_nothing_compared_does_not_pass():
    result = check_pair(torch.Tensor.item, torch.Tensor.item)
    assert (result.outcome, result.reason[:23]) == ("absent", "cpu raises RuntimeError")
    assert not meets_targets([result])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_crash_or_a_hang_costs_one_job():
    jobs = [lambda: os._exit(1), lambda: time.sleep(60), lambda: 7]
    outcomes = [outcome for *_, outcome in run_all(lambda job: job(), jobs, workers=1, timeout=3)]
    assert outcomes == ["the process crashed", "no answer in 3 s", 7]
