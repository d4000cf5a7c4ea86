"""The settings of `with` blocks, when threads overlap."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from torchtpu._blocks import choosing

tpu = torch.tpu


@pytest.fixture
def elsewhere():
    """Call a function on one other thread, and wait for it."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def program():
    x = torch.ones(3, 3).to("tpu")
    with tpu.capture_programs() as programs, tpu.dry_run():
        _needed = x @ x
    return programs[0]


def options(name):
    return tpu.compiler.custom_compiler_options({name: True})


# Each has two values, and a way to tell which is in force.
SETTINGS = {
    "precision": (
        tpu.precision,
        [tpu.Precision.DEFAULT, tpu.Precision.HIGH],
        lambda: tpu.Precision[re.search(r"precision (\w+)>", program().stablehlo)[1]],
    ),
    "padding": (
        tpu.padding,
        [tpu.Padding.FORCE, tpu.Padding.OFF],
        lambda: tpu.Padding.FORCE if program().padded_rules else tpu.Padding.OFF,
    ),
    "eager mode": (tpu.set_eager_mode, list(tpu.EagerMode)[1:], tpu.get_eager_mode),
    "options": (options, ["one", "two"], lambda: "".join(program().options or {})),
    "scope": (
        tpu.profiler.named_scope,
        ["one", "two"],
        lambda: "".join(re.findall(r'"([\w/]+)/aten::mm', program().stablehlo)[:1]),
    ),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_each_thread_has_its_own_block_and_none_outlasts_them(name, elsewhere):
    block, (mine, theirs), observe = SETTINGS[name]
    before, other = observe(), contextlib.ExitStack()
    with block(mine):
        assert elsewhere(observe) == mine
        elsewhere(other.enter_context, block(theirs))
        assert (observe(), elsewhere(observe)) == (mine, theirs)
    assert elsewhere(observe) == theirs
    elsewhere(other.close)
    assert (observe(), elsewhere(observe)) == (before, before)


def test_work_that_another_thread_launches_keeps_its_own_threads_padding(elsewhere):
    x, other = torch.ones(3).to("tpu"), contextlib.ExitStack()
    elsewhere(other.enter_context, choosing({"padding": tpu.Padding.FORCE.value}, private=True))
    with tpu.capture_programs() as programs:
        elsewhere(torch.sin, x).cos().cpu()
    elsewhere(other.close)
    assert [(each.rules, each.padded_rules) for each in programs if each.rules] == [
        (["sin"], ["sin"]),
        (["cos"], []),
    ]


def test_overlapping_dry_runs_end_with_the_last(elsewhere):
    x, other = torch.ones(1).to("tpu"), contextlib.ExitStack()
    with tpu.dry_run():
        elsewhere(other.enter_context, tpu.dry_run())
    assert elsewhere(lambda: (x + 1).item()) == 0
    elsewhere(other.close)
    assert (x + 1).item() == 2


@pytest.mark.parametrize(
    ("watch", "count"),
    [
        (tpu.capture_programs, len),
        (tpu.explain, lambda report: sum(e.count for e in report.entries if e.kind == "read")),
    ],
)
def test_overlapping_observers_each_get_their_own_span(watch, count, elsewhere):
    x, other = torch.ones(1).to("tpu"), contextlib.ExitStack()
    with watch() as mine:
        x.sin().item(), x.cos().item()
        theirs = elsewhere(other.enter_context, watch())
    x.tan().item()
    elsewhere(other.close)
    assert (count(mine), count(theirs)) == (2, 1)


def test_an_assigned_eager_mode_ends_with_its_own_threads_block_alone(elsewhere):
    fused, alone, blocking = tpu.EagerMode
    assign = partial(setattr, tpu, "eager_mode")
    with tpu.set_eager_mode(alone):
        assign(blocking)
        assert tpu.eager_mode == blocking
    assert tpu.eager_mode == fused
    with tpu.set_eager_mode(alone):
        elsewhere(assign, blocking)
    kept = tpu.eager_mode
    assign(fused)
    assert kept == blocking
