"""Proof that the comparison of recorded programs can fail, and covers each kind of program."""

import pytest
import torch
import torch.distributed as dist

from conformance.programs import captured, collectives, compiled, eager
from conformance.programs.__main__ import main
from conformance.programs.job import as_first_rank
from conformance.programs.models import STEPS
from conformance.programs.recording import programs_of, record_all


def sine():
    return torch.ones(3, device="tpu").sin()


def cosine():
    return torch.ones(3, device="tpu").cos()


@pytest.fixture
def compare(tmp_path, capsys):
    """Record two sets of workloads, and return the comparison's exit status and output."""

    def run(before, after):
        record_all(before, tmp_path / "before")
        record_all(after, tmp_path / "after")
        status = main(["compare", str(tmp_path / "before"), str(tmp_path / "after")])
        return status, capsys.readouterr().out

    return run


def test_equal_workloads_do_not_differ_and_compile_nothing(compare):
    assert compare({"a": sine}, {"a": sine}) == (0, "0 of 1 programs differ.\n")
    assert torch.tpu.stats()["compiles"] == 0


def test_a_changed_program_is_shown(compare):
    status, output = compare({"a": sine, "b": sine}, {"a": sine, "b": cosine})
    assert status == 1
    assert output.startswith("b/000.mlir: differs from line ")
    assert any(line.startswith("-") and "stablehlo.sine" in line for line in output.splitlines())
    assert any(line.startswith("+") and "stablehlo.cosine" in line for line in output.splitlines())
    assert output.endswith("1 of 2 programs differ.\n")


def test_a_program_that_either_side_lacks_is_a_difference(compare, tmp_path):
    status, output = compare({"a": sine, "old": sine}, {"a": sine, "new": sine})
    assert status == 1
    assert f"old/000.mlir: absent from {tmp_path / 'after'}" in output
    assert f"new/000.mlir: absent from {tmp_path / 'before'}" in output


def test_a_workload_that_reads_is_recorded_with_real_values(tmp_path):
    def choose():
        return sine() if torch.ones(3, device="tpu").sum().item() == 3 else cosine()

    record_all({"a": choose}, tmp_path)
    assert "stablehlo.sine" in (tmp_path / "a" / "001.mlir").read_text()


def test_folders_with_no_programs_do_not_pass_for_equal(tmp_path):
    with pytest.raises(SystemExit, match="holds no recorded programs"):
        main(["compare", str(tmp_path), str(tmp_path / "mistyped")])


def test_a_recording_does_not_mix_with_an_older_one(tmp_path):
    (tmp_path / "000.mlir").touch()
    with pytest.raises(SystemExit, match="not an empty folder"):
        main(["record", str(tmp_path)])


def launches_with(programs, *names):
    """Return the launches of each program that holds all of these instructions."""
    return [p.launches for p in programs if all(f"hlo.{name}" in p.stablehlo for name in names)]


def test_an_eager_workload_is_cut_between_its_reads_and_its_writes():
    programs = programs_of(eager.partial_write)
    # Each write shares a program with the next read, and the first read has none before it.
    assert launches_with(programs, "reduce") == [1, STEPS - 1]


def test_a_compiled_workload_is_a_chain_of_equal_layers():
    counts = torch._dynamo.utils.counters["stats"]
    graphs = counts["unique_graphs"]
    programs = programs_of(compiled.equal_layers)
    assert counts["unique_graphs"] == graphs + 1
    assert max(launches_with(programs, "dot_general")) >= 3 * STEPS


def test_a_captured_workload_is_one_program_for_the_whole_step():
    assert [program.launches for program in programs_of(captured.dropout)] == [STEPS]


@pytest.mark.parametrize(
    ("workload", "joined"),
    [(collectives.single, []), (collectives.spmd_safe, [STEPS]), (collectives.captured, [STEPS])],
    ids=["single", "spmd_safe", "captured"],
)
def test_collectives_join_programs_as_on_a_tpu_and_leave_no_job_behind(workload, joined):
    programs = programs_of(as_first_rank(workload))
    assert launches_with(programs, "reduce_scatter")
    assert launches_with(programs, "sine", "all_reduce", "reduce_scatter") == joined
    assert not dist.is_initialized()
    assert dist.Backend.default_device_backend_map["tpu"] == "tpu_dist"
