import inspect
import time

import pytest
import torch
from parity import run_script


def next_line():
    return inspect.currentframe().f_back.f_lineno + 1


def entries(report, kind):
    return [entry for entry in report.entries if entry.kind == kind]


@pytest.mark.usefixtures("first_sizes")
def test_a_compile_names_its_line_and_what_differed():
    def step(x):
        line = next_line()
        y = x.asinh()
        y.erfc().cumsum(0).cpu()
        return line

    step(torch.ones(5, 3).to("tpu"))
    with torch.tpu.explain() as report:
        line = step(torch.ones(7, 3).to("tpu"))
    [entry] = entries(report, "compile")
    assert (entry.file, entry.line, entry.count) == (__file__, line, 1)
    assert "asinh changed from f32[5, 3] to f32[7, 3]; it is padded from 7 to 8" in entry.cause
    assert f"{__file__}:{line}: " in str(report)


@pytest.mark.usefixtures("first_sizes")
def test_reads_are_grouped_by_line_and_the_costliest_comes_first():
    x = torch.arange(4.0).to("tpu")
    with torch.tpu.explain() as report:
        for _ in range(3):
            line = next_line()
            x.sum().item()
        x[x > 1].cpu()
    reads = {(entry.line, entry.count, entry.cause) for entry in entries(report, "read")}
    assert (line, 3, "a number is copied to the host") in reads
    assert any(at == line + 1 and "depends on data" in cause for at, _, cause in reads)
    seconds = [entry.seconds for entry in report.entries]
    assert seconds == sorted(seconds, reverse=True)
    assert seconds[-1] > 0


@pytest.mark.usefixtures("first_sizes")
def test_a_reads_time_leaves_out_the_compile_that_it_waited_for():
    x, started = torch.ones(13, 13).to("tpu"), time.perf_counter()
    with torch.tpu.explain() as report:
        x.lgamma().sort().values.cpu()
    # The entries' spans lie within the block, so only an overlap could exceed it, on any machine.
    assert sum(entry.seconds for entry in report.entries) < time.perf_counter() - started
    assert {entry.kind for entry in report.entries} == {"compile", "read"}


@pytest.mark.usefixtures("first_sizes")
def test_a_backward_pass_belongs_to_the_line_that_started_it():
    x = torch.ones(3, 11, device="tpu", requires_grad=True)
    loss = x.atanh().sum()
    with torch.tpu.explain() as report:
        line = next_line()
        loss.backward()
    assert {(entry.file, entry.line) for entry in report.entries} == {(__file__, line)}


@pytest.mark.usefixtures("first_sizes")
def test_a_block_that_raises_still_ends_its_report():
    with pytest.raises(KeyError), torch.tpu.explain() as report:
        raise KeyError
    assert str(report) == "No compiles, host reads or fallbacks."


def test_a_fallback_is_reported_and_a_loop_that_keeps_compiling_warns_once():
    result = run_script(
        """
        import warnings, torch
        warnings.simplefilter("always")
        with torch.tpu.explain() as report:
            torch.linalg.eigvals(torch.eye(3, device="tpu"))
        print(report)
        for length in range(3, 40):
            torch.fft.fft(torch.ones(length, device="tpu")).cpu()
        """
    )
    assert "fallback <string>:5: aten::" in result.stdout
    assert result.stderr.count("keeps compiling") == 1
    assert "torch.tpu.explain()" in result.stderr
