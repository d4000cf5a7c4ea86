"""`torchtpu run`, and the names that a script has once "cuda" is replaced by "tpu"."""

import io
import json
import zipfile
from pathlib import Path

import pytest
import torch
from parity import run_python, run_script, torchrun

from torchtpu._as_cuda.device_tests import lines_with_tests

TESTS = Path(__file__).parent
FOR_CUDA = TESTS / "scripts/for_cuda.py"


def torchtpu_run(*arguments, **environment):
    return run_python(
        "-m", "torchtpu", "run", *arguments, TORCH_TPU_FALLBACK="error", **environment
    )


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_what_scripts_for_cuda_touch(marks):
    result = torchtpu_run("-m", "pytest", "-q", "-m", marks, TESTS / "as_cuda", cwd=TESTS.parent)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_script_gives_the_losses_of_its_renamed_form(ranks, tmp_path):
    renamed = tmp_path / "renamed.py"
    renamed.write_text(FOR_CUDA.read_text().replace("cuda", "tpu").replace("nccl", "tpu_dist"))
    if ranks == 1:
        results = torchtpu_run(FOR_CUDA), run_python(renamed)
    else:
        results = torchtpu_run("--nproc", ranks, FOR_CUDA), torchrun(ranks, renamed)
    assert [each.returncode for each in results] == [0, 0], [each.stderr for each in results]
    actual, expected = (json.loads(each.stdout) for each in results)
    assert (actual, len(actual)) == (expected, 6)
    assert "these lines" not in results[0].stderr


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_script_for_pytorch_xla_trains(ranks, tmp_path):
    result = torchtpu_run(TESTS / "scripts/for_xla.py", tmp_path / "weights.pt", ranks)
    assert result.stdout == f"{ranks} ranks logged 3\n", result.stderr


SPAWNING = """
import multiprocessing, sys, torch
def child():
    x = torch.ones(1).cuda()
    print(x.device, x.is_cuda, flush=True)
if __name__ == "__main__":
    process = multiprocessing.get_context("spawn").Process(target=child)
    process.start()
    process.join()
    print(sys.argv[1:], flush=True)
    sys.exit(7)
"""


@pytest.mark.parametrize("options", [[], ["--nproc", " All"]])
def test_the_arguments_and_the_status_are_the_scripts_and_its_children_follow(options, tmp_path):
    (tmp_path / "my train.py").write_text(SPAWNING)
    result = torchtpu_run(*options, "-m", "my train", "--n", "-m", "a b", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (7, "tpu:0 False\n['--n', '-m', 'a b']\n")
    assert result.stderr.count("my train.py:5: print(x.device, x.is_cuda") == 1


def test_it_can_be_turned_on_after_the_device_and_the_compiler_were_used():
    result = run_script(
        """
        import torch
        x = torch.compile(lambda x: x + 1)(torch.ones(2, 2, device="tpu"))
        print(torch.cuda.is_available())
        torch.tpu.as_cuda()
        torch.tpu.as_cuda()

        @torch.compile(fullgraph=True)
        def function(x):
            with torch.autocast("cuda"):
                return x @ torch.ones(2, device="cuda") if torch.cuda.is_available() else x
        print(function(x))
        """
    )
    expected = "False\ntensor([4., 4.], device='tpu:0', dtype=torch.float16)\n"
    assert result.stdout == expected, result.stderr


def test_a_library_that_probes_for_pytorch_xla_finds_none():
    probe = "try:\n import torch_xla\nexcept ImportError as error:\n print(error)"
    result = run_script(
        f"""
        import torch
        exec(compile({probe!r}, torch.__file__, "exec"), dict(__name__="library"))
        import torch_xla
        """,
        TORCH_TPU_AS_CUDA=" True",
    )
    assert (result.returncode, result.stdout) == (0, "No module named 'torch_xla'\n"), result.stderr


def test_bad_input_is_an_error_that_lists_the_choices():
    assert "use one of 1, true" in run_script("import torch", TORCH_TPU_AS_CUDA="yes").stderr
    assert "there is no script 'gone.py'" in torchtpu_run("gone.py").stderr


@pytest.mark.parametrize(
    ("source", "lines"),
    [
        ("if x.is_cuda: pass", [1]),
        ("a = x.device.type == 'cuda'\nb = 'cuda' in str(p.device)", [1, 2]),
        ("a = str(x.device).startswith('cuda')\nb = x.type() == 'torch.cuda.FloatTensor'", [1, 2]),
        ("device = torch.device('cuda', 0)\nassert x.device == device", [2]),
        ("def f(m):\n d = next(m.parameters()).device\n return d.type != 'cuda'", [3]),
        ("match x.device.type:\n case 'cuda': pass", [1]),
        ("a = x.device.type in ('cuda', 'tpu')\nb = x.device == y.device", []),
        ("device = torch.device('cuda')\na = device.type == 'cuda'\nb = 'cuda' in name", []),
        ("a = args.device.type == 'cuda'\nb = self.device == 'cuda'  # x.is_cuda", []),
        ("self.device = torch.device('cuda')\na = self.device.type == 'cuda'", []),
        ("def f(x):\n d = x.device\ndef g(d):\n return d.type == 'cuda'", []),
    ],
)
def test_tests_of_a_tensors_device_are_told_from_those_of_a_scripts_own(source, lines):
    assert lines_with_tests(source) == lines


def test_a_plan_takes_a_script_for_cuda(tmp_path):
    command = "-m", "torchtpu", "plan", "--tpu", "v6e-4", "--json", tmp_path / "plan.json"
    result = run_python(*command, "--steps", "2", FOR_CUDA)
    assert result.returncode == 0, result.stderr
    assert "all_reduce" in (tmp_path / "plan.json").read_text().replace("-", "_")


@pytest.mark.slow
def test_libraries_that_ask_for_cuda_train_on_the_device():
    result = torchtpu_run(TESTS / "scripts/with_libraries.py")
    assert result.stdout.splitlines()[-1:] == ["tpu True tpu True"], result.stderr


def test_renamed_flags_are_the_ones_that_count():
    before = torch.backends.cuda.matmul.fp32_precision
    with torch.backends.__allow_nonbracketed_mutation():
        torch.backends.tpu.matmul.fp32_precision = "tf32"
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
        torch.backends.tpu.matmul.fp32_precision = before
    assert torch.version.tpu
    properties = torch.tpu.get_device_properties(0)
    assert (properties.major, properties.minor) == torch.tpu.get_device_capability()


@pytest.mark.filterwarnings("ignore:torch.set_default_tensor_type")
def test_the_legacy_tensor_types():
    x = torch.tpu.LongTensor([[1, 2]])
    assert (x.tolist(), x.type(), torch.tpu.HalfTensor(2, 3).shape) == (
        [[1, 2]],
        "torch.tpu.LongTensor",
        (2, 3),
    )
    assert isinstance(x.cpu().type(torch.tpu.FloatTensor), torch.tpu.FloatTensor)
    assert not any(isinstance(each, torch.tpu.FloatTensor) for each in (x, torch.ones(1)))
    torch.set_default_tensor_type(torch.tpu.DoubleTensor)
    made = torch.ones(1)
    torch.set_default_tensor_type(torch.FloatTensor)
    assert (made.type(), torch.ones(1).type()) == ("torch.tpu.DoubleTensor", "torch.FloatTensor")


def test_a_profile_has_ranges_and_a_track_for_the_device(tmp_path):
    with torch.profiler.profile() as profile, torch.tpu.nvtx.range("outer {}", 1):
        assert torch.tpu.nvtx.range_push("inner") == 0
        torch.ones(4).tpu().sum().item()
        assert (torch.tpu.nvtx.range_pop(), torch.tpu.nvtx.range_pop()) == (0, -1)
    table = profile.key_averages().table(sort_by="tpu_time_total")
    assert table.index("tpu::launch") < min(table.index("outer 1"), table.index("inner"))
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    (track,) = (
        e["pid"] for e in events if e["name"] == "process_name" and e["args"]["name"] == "tpu"
    )
    assert {e["name"] for e in events if (e["pid"], e["ph"]) == (track, "X")} == {
        "tpu::launch(aten::sum)"
    }


def test_a_checkpoint_that_was_saved_on_cuda_opens_on_the_device():
    torch.tpu.init()
    torch.save(torch.arange(3), plain := io.BytesIO())
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(tagged := io.BytesIO(), "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:1"))
    loaded = torch.load(io.BytesIO(tagged.getvalue()))
    assert (loaded.device, loaded.tolist()) == (torch.device("tpu", 1), [0, 1, 2])


def test_a_fraction_of_the_memory_caps_tensors():
    total = torch.tpu.get_device_properties(0).total_memory
    torch.tpu.set_per_process_memory_fraction((torch.tpu.memory_allocated() + (1 << 24)) / total)
    try:
        assert torch.ones(1 << 10, device="tpu").sum().item() == 1 << 10
        with pytest.raises(torch.OutOfMemoryError):
            torch.ones(1 << 24, device="tpu")
    finally:
        torch.tpu.set_per_process_memory_fraction(1.0)
    assert torch.tpu.get_per_process_memory_fraction() == 1


def test_an_offloaded_cache_gives_the_same_tokens():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32, num_hidden_layers=2, **sizes))
    prompt, options = torch.tensor([[3, 4, 5]]), {"max_new_tokens": 3, "do_sample": False}
    expected = model.generate(prompt, **options)
    actual = model.tpu().generate(prompt.tpu(), cache_implementation="offloaded", **options)
    assert actual.tolist() == expected.tolist()
