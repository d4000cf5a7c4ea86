"""Each test starts the ranks of a script in tests/ranks, on loopback."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from parity import run_python, run_script, torchrun

RANKS = Path(__file__).parent / "ranks"


def passes(count, script, *arguments, **environment):
    result = torchrun(count, RANKS / script, *arguments, **environment)
    assert result.stdout.count("passed") == count, result.stderr


@pytest.mark.parametrize("count", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_every_collective_between_processes(count):
    passes(count, "collectives.py")


@pytest.mark.slow
def test_ranks_that_name_their_own_device_as_on_a_tpu(tmp_path):
    passes(2, "collectives.py", TORCH_TPU_FORMS="tpu", TORCH_TPU_CACHE_DIR=str(tmp_path))


def test_every_collective_as_stablehlo_between_threads():
    result = run_python(RANKS / "collectives.py", "threads", "4", TORCH_TPU_CPU_DEVICES="4")
    assert result.stdout == "passed\n", result.stderr


STYLES = ["ddp", "ddp_options", "tensor", "sequence", "fsdp", "fsdp_bfloat16"]


def test_two_ranks_follow_one_cpu_and_stop_compiling():
    short_of_memory = "ddp_recomputed", "fsdp_recomputed", "fsdp_offloaded"
    passes(2, "styles.py", *STYLES, "sync_batch_norm", *short_of_memory)


@pytest.mark.slow
def test_every_style_under_torch_compile():
    passes(2, "styles.py", *(f"{style}:compiled" for style in STYLES))


@pytest.mark.slow
def test_four_ranks_as_a_grid_save_what_two_load(tmp_path):
    passes(4, "styles.py", "grid", "grid:compiled", "memory", "save", CHECKPOINT=str(tmp_path))
    passes(2, "styles.py", "load", CHECKPOINT=str(tmp_path))


@pytest.mark.slow
def test_a_jax_function_on_a_mesh_gives_each_rank_its_share():
    passes(4, "meshes.py")


def test_a_fault_gives_an_error_that_names_the_collective():
    faults = "diverged", "skipped", "mismatched", "strayed", "unsent", "poisoned", "dead"
    result = torchrun(2, RANKS / "faults.py", *faults)
    seen = dict(line.split(": ", 1) for line in result.stdout.splitlines())
    on_both = {f"{fault} {rank}" for fault in ("mismatched", "strayed") for rank in (0, 1)}
    poisoned = {"poisoned 0": "DistBackendError", "poisoned 1": "IndexError"}
    assert set(seen) == {"skipped 0", "unsent 0", "dead 0", *on_both, *poisoned}, result
    assert {each: seen[each].partition(":")[0] for each in poisoned} == poisoned
    assert all("another shape" in seen[each] for each in on_both)
    assert "DistBackendError: all_gather of tensor<2xf32> failed on rank 0" in seen["skipped 0"]
    assert "did not reach it within 3s" in seen["skipped 0"]
    assert "all_reduce" in seen["mismatched 1"]
    assert "recv" in seen["unsent 0"]
    assert "broadcast" in seen["dead 0"]


def compiles_between_threads(*checks, **settings):
    result = run_python(
        RANKS / "graphs.py", "threads", *checks, TORCH_TPU_CPU_DEVICES="2", **settings
    )
    assert result.returncode == 0, result.stderr
    return int(result.stdout)


@pytest.mark.parametrize(
    "checks", ["ddp tensor_parallel fsdp", "differing_ranks waiting_on_the_host"]
)
def test_the_collectives_of_a_steady_eager_loop_join_its_programs(checks):
    result = run_python(RANKS / "windows.py", *checks.split(), TORCH_TPU_CPU_DEVICES="2")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("group", "warm"), [("whole", "0 1\n"), ("halves", "2 0\n"), ("backwards", "2 ")]
)
def test_only_a_program_for_all_of_a_jobs_devices_goes_through_the_disk(group, warm, tmp_path):
    """The script prints its compiles and loads. A send also has programs for one device."""
    settings = {"TORCH_TPU_CPU_DEVICES": "4", "TORCH_TPU_CACHE_DIR": str(tmp_path)}
    _, second = (run_python(RANKS / "subgroups.py", group, **settings) for _ in range(2))
    assert second.stdout.startswith(warm), second.stderr


def test_a_large_all_reduce_is_in_place_and_the_ranks_may_differ_in_that():
    settings = {"TORCH_TPU_CPU_DEVICES": "4", "TORCH_TPU_PRINT_SCHEDULES": "1"}
    result = run_python(RANKS / "subgroups.py", "donating", **settings)
    assert result.returncode == 0, result.stderr
    assert [result.stderr.count(f"{{all_reduce}}[0{mark}]") for mark in ("*", "")] == [7, 1]


def test_collectives_join_compiled_and_captured_graphs():
    assert compiles_between_threads("compiled_layer", "captured_step") > 0


@pytest.mark.slow
def test_ranks_may_differ_in_a_graph_and_its_programs_are_kept_on_disk(tmp_path):
    settings = {"TORCH_TPU_CACHE_DIR": str(tmp_path), "TORCH_TPU_FORMS": "tpu"}
    cold, warm = (
        compiles_between_threads("compiled_layer", "differing_ranks", **settings) for _ in range(2)
    )
    assert cold > warm == 0


@pytest.mark.slow
def test_graphs_with_collectives_between_processes_compile_once(tmp_path):
    checks = "compiled_layer", "differing_ranks", "captured_step", "captured_ddp"
    cold, warm = (
        torchrun(2, RANKS / "graphs.py", "processes", *checks, TORCH_TPU_CACHE_DIR=str(tmp_path))
        for _ in range(2)
    )
    assert sum(map(int, cold.stdout.split())) > 0, cold.stderr
    assert warm.stdout.split() == ["0", "0"], warm.stderr


@pytest.mark.parametrize("style", ["ddp", pytest.param("by_hand", marks=pytest.mark.slow)])
def test_the_survivor_of_a_killed_rank_saves_its_last_whole_step(style, tmp_path):
    def run(rank):
        return run_python(RANKS / "survivor.py", style, rank, tmp_path)

    survivor, killed = ThreadPoolExecutor(2).map(run, range(2))
    assert killed.returncode == -signal.SIGKILL
    assert (survivor.stdout, survivor.returncode) == ("resumed after 4 steps\n", 0), survivor.stderr


@pytest.mark.slow
def test_a_rank_that_exits_unread_still_takes_part():
    result = torchrun(2, RANKS / "faults.py", "unread")
    assert (result.stdout, result.returncode) == ("unread 1: 2.0\n", 0), result.stderr


def test_ranks_that_differ_within_spmd_safe_are_told_so():
    result = run_script(
        """
        import torch, torch.distributed as dist
        from concurrent.futures import ThreadPoolExecutor
        from torch.testing._internal.distributed.multi_threaded_pg import _install_threaded_pg
        _install_threaded_pg()
        torch._C._distributed_c10d._set_thread_isolation_mode(True)
        store = dist.HashStore()

        @torch.tpu.distributed.spmd_safe
        def step(x, rank):
            dist.all_reduce(x := x.sin() if rank else x.cos())
            return x

        def as_rank(rank):
            torch.tpu.set_device(rank)
            dist.init_process_group(store=store, rank=rank, world_size=2)
            try:
                step(torch.ones(2).tpu(), rank).cpu()
            except dist.DistBackendError as error:
                return "spmd_safe" in str(error)

        print(list(ThreadPoolExecutor(2).map(as_rank, range(2))))
        """,
        TORCH_TPU_CPU_DEVICES="2",
    )
    assert result.stdout == "[True, True]\n", result.stderr


def test_a_plugin_meets_the_other_ranks_on_torchs_store(stand_in_plugin):
    script = Path(stand_in_plugin).with_name("meet.py")
    script.write_text("import torch; print(torch.ones(1).tpu().item())")
    result = torchrun(2, script, TORCH_TPU_BACKEND=stand_in_plugin)
    assert result.stdout.count("1.0") == 2, result.stderr
    assert {"rank 0 heard from 1", "rank 1 heard from 0"} <= set(result.stderr.splitlines())


@pytest.mark.slow
def test_the_launch_environment_leaves_the_users_own(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    torch.tpu.distributed.set_tpu_launch_env(nproc_per_node=3)
    torch.tpu.distributed.set_tpu_launch_env(nproc_per_node=2)
    assert os.environ["WORLD_SIZE"] == "3"
    command = [sys.executable, "-m", "torch.tpu.distributed", "--nnodes=2", "--nproc-per-node=4"]
    assert subprocess.check_output(command, text=True) == "export WORLD_SIZE=8\n"


LLAMA_BLOCK = """
import sys, torch, torch.distributed as dist
sys.path[:0] = {paths!r}
import chat_model, collectives, llama
dist.init_process_group()
size = dist.get_world_size()
collectives.same = lambda *_: None
for check in (collectives.reductions, collectives.gathers_and_scatters, collectives.marked_regions):
    check(0, list(range(size)))
x, rows = torch.ones(8, 128).tpu(), [torch.ones(8, 128).tpu() for _ in range(size)]
dist.broadcast(x, 1), dist.reduce(x, 1), dist.gather(x, rows), dist.scatter(x, rows)
dist.send(x, 1), dist.recv(x, 1), dist.barrier()
options = llama.parse(["--preset=llama3-8b", "--tensor-parallel=8", "--length=256"])
options.config = {{**options.config, "num_hidden_layers": 1, "vocab_size": 512}}
task = chat_model.prepare(options)
task.loss(task.model, task.data[:1][0].tpu()).backward()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "tpu",
    [
        "stand-in",
        *(
            pytest.param(t, marks=pytest.mark.libtpu)
            for t in ("v5e-8", "v6e-8", "tpu7x-8", "v6e-256")
        ),
    ],
)
def test_every_collective_and_a_tensor_parallel_llama_compile(tpu, tmp_path, stand_in_plugin):
    paths = [str(RANKS), str(RANKS.parent.parent / "examples")]
    (script := tmp_path / "block.py").write_text(LLAMA_BLOCK.format(paths=paths))
    library = {"TPU_LIBRARY_PATH": stand_in_plugin} if tpu == "stand-in" else {}
    result = run_python(
        "-m", "torchtpu", "plan", "--dry", "--tpu", "v6e-8" if library else tpu, script, **library
    )
    assert result.returncode == 0, result.stdout + result.stderr
