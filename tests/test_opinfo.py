"""A fixed sample of the conformance suite, and proof that the suite can fail."""

import copy
import json
import os
import re
import subprocess
import sys
import time

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db

from conformance.check import check
from conformance.workers import run_all

ENTRIES = """
    add div.floor_rounding pow remainder lerp clamp where erfinv lgamma atanh logaddexp copysign
    sum prod var amax argmin logsumexp cumsum cummax sort topk median unique searchsorted
    __getitem__ index_put gather scatter_reduce.amax index_add masked_scatter nonzero take
    cat roll tril diag_embed as_strided unfold linspace arange eye multinomial
    addmm bmm einsum cdist fft.rfft linalg.cholesky linalg.solve linalg.qr linalg.eigh
"""
LAYERS = """
    conv2d conv_transpose1d max_pool2d avg_pool2d adaptive_avg_pool2d interpolate.bilinear
    pad.reflect batch_norm layer_norm group_norm scaled_dot_product_attention cross_entropy
    embedding embedding_bag gelu softplus dropout
"""


def test_a_sample_of_entries_passes_with_no_fallback(tmp_path):
    names = ENTRIES.split() + [f"nn.functional.{name}" for name in LAYERS.split()]
    results = tmp_path / "results.jsonl"
    options = ["-k", "|".join(map(re.escape, names)), "-n", "2", "--results", results]
    subprocess.run([sys.executable, "-m", "conformance", *options], check=False)
    rows = [json.loads(line) for line in results.read_text().splitlines()]
    assert {row["entry"] for row in rows} == set(names)
    assert [r for r in rows if r["outcome"] not in ("pass", "absent") or r["fallbacks"]] == []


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
    entry = copy.copy(next(op for op in op_db if op.full_name == "sin"))
    entry.op = lambda x, **out: fault(x.sin()) if x.is_tpu else x.sin()
    result, _ = check(entry, "float32")
    assert (result.outcome, reason in result.reason) == ("wrong", True)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_crash_or_a_hang_costs_one_job():
    jobs = [lambda: os._exit(1), lambda: time.sleep(60), lambda: 7]
    outcomes = [outcome for *_, outcome in run_all(lambda job: job(), jobs, workers=1, timeout=3)]
    assert outcomes == ["the process crashed", "no answer in 3 s", 7]
