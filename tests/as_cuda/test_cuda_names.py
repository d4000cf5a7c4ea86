"""What scripts for CUDA touch. test_as_cuda.py runs this folder under `torchtpu run`."""

import importlib
import io
import json
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils import cpp_extension

from _torchtpu_chips import count_gpus

FIRST = torch.device("tpu", 0)
WAYS = {
    "string": lambda: torch.ones(2, device="cuda"),
    "device": lambda: torch.arange(2, device=torch.device("cuda", 0)),
    "data": lambda: torch.tensor([1.0], device="cuda:0"),
    "asarray": lambda: torch.asarray([1.0], device="cuda"),
    "method": lambda: torch.ones(2).cuda(),
    "method with index": lambda: torch.ones(2).cuda(0, non_blocking=True),
    "method with name": lambda: torch.ones(2).cuda("cuda:0"),
    "to": lambda: torch.ones(2).to("cuda", torch.half),
    "like": lambda: torch.zeros_like(torch.ones(2), device="cuda"),
    "like ours": lambda: torch.rand_like(torch.ones(2).cuda(), device="cuda:0"),
    "new": lambda: torch.ones(2).cuda().new_full((1,), 3, device="cuda"),
    "sparse": lambda: torch.sparse_coo_tensor([[0]], [1.0], device="cuda"),
    "storage": lambda: torch.ones(2).untyped_storage().cuda(),
    "module": lambda: nn.Linear(2, 2).cuda(0).weight,
    "to_empty": lambda: nn.Linear(2, 2, device="meta").to_empty(device="cuda").weight,
    "legacy type": lambda: torch.cuda.FloatTensor([1.0]),
    "type by name": lambda: torch.ones(2).type("torch.cuda.LongTensor"),
    "type": lambda: torch.ones(2).type(torch.cuda.HalfTensor),
    "generator": lambda: torch.randperm(3, device="cuda", generator=torch.Generator("cuda")),
}


@pytest.mark.parametrize("make", WAYS.values(), ids=WAYS)
def test_each_way_to_name_cuda_holds_in_threads_and_in_backward_hooks(make):
    x, made = torch.ones(1, device="cuda", requires_grad=True), [make()]
    x.register_hook(lambda _: made.append(make()))
    x.sum().backward()
    with ThreadPoolExecutor() as pool:
        made.append(pool.submit(make).result())
    assert [each.device for each in made] == [FIRST] * 3


def test_an_index_names_that_device():
    with torch.cuda.device("cuda:1"):
        made = [torch.ones(1, device="cuda"), torch.ones(1).cuda()]
    made += [torch.ones(1).cuda(1), torch.ones(1).cuda().to("cuda:1")]
    assert {each.device for each in made} == {torch.device("tpu", 1)}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_tensor_that_is_there_already_is_not_copied(mode):
    with mode():
        x = torch.ones(2, device="cuda")
        assert all(y is x for y in (x.cuda(), x.to("cuda"), x.to("cuda:0", torch.float32)))


@pytest.mark.filterwarnings("ignore:torch.set_default_tensor_type")
def test_a_default_device_gives_no_tensor_on_the_cpu():
    with torch.device("cuda"):
        made = [nn.Linear(2, 2).weight]
    try:
        torch.set_default_device("cuda")
        made.append(torch.ones(1))
        torch.set_default_device(None)
        torch.set_default_tensor_type(torch.cuda.FloatTensor)
        made += [torch.ones(1), torch.Tensor(2)]
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)
    assert [each.device for each in made] == [FIRST] * 4
    assert torch.ones(1).is_cpu


def test_torch_cuda_answers_for_the_device_and_real_gpus_are_still_counted():
    assert (torch.cuda.is_available(), torch.cuda.device_count(), count_gpus()) == (True, 2, 0)
    assert torch.accelerator.current_accelerator().type == "cuda"
    torch.accelerator.synchronize(torch.device("cuda"))
    torch.cuda.manual_seed(3)
    assert torch.tpu.initial_seed() == 3
    assert torch.equal(torch.cuda.random.get_rng_state("cuda:0"), torch.tpu.get_rng_state())
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    with torch.cuda.stream(torch.cuda.Stream()), torch.cuda.nvtx.range("sum"):
        x = torch.ones(1 << 16, device="cuda")
    end.record()
    torch.cuda.synchronize("cuda")
    assert start.elapsed_time(end) > 0
    assert torch.cuda.memory.max_memory_allocated() >= x.nbytes
    assert torch.cuda.default_generators[0].device == FIRST
    assert isinstance(torch.default_generator, torch.Generator)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        x.add_(1)
    graph.replay()
    assert x[0].item() == 2
    with pytest.raises(NotImplementedError, match=r"torch\.cuda\.temperature has no counterpart"):
        torch.cuda.temperature()


class InFloat32(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
    def forward(context, x):
        return x @ x


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_no_cast_is_dropped():
    x = torch.ones(2, 2).cuda()
    with torch.cuda.amp.autocast():
        assert (x @ x).dtype == torch.float16
        assert torch.is_autocast_enabled()
        assert InFloat32.apply(x @ x).dtype == torch.float32
    for outer, inner in [("cuda", x.device.type), (x.device.type, "cuda")]:
        with torch.autocast(outer, torch.bfloat16):
            assert (x @ x).dtype == torch.get_autocast_dtype("cuda") == torch.bfloat16
            with torch.autocast(inner, enabled=False):
                assert ((x @ x).dtype, torch.is_autocast_enabled("cuda")) == (torch.float32, False)
            assert torch.is_autocast_enabled("cuda")
    assert (x @ x).dtype == torch.float32
    scaler = torch.amp.GradScaler()
    assert scaler.scale(x).sum().item() == 4 * 2**16
    scaler.update(torch.tensor(8.0).cuda())
    assert scaler.get_scale() == 8


def test_compiled_code_takes_the_branches_of_eager_code():
    def function(x, on_host):
        device = "cuda" if torch.cuda.is_available() else "cpu"
        with torch.autocast("cuda", torch.bfloat16):
            y = (
                x
                @ torch.ones(2, 2, device=device)
                * (2 if torch.is_autocast_enabled("cuda") else 3)
            )
        z = torch.arange(2, device="cuda:0") + on_host.cuda() + on_host.to("cuda") + x.to("cuda")
        return y, z + torch.tensor([1, 2], device="cuda") + x.is_cuda

    inputs = torch.ones(2, 2, device="cuda", requires_grad=True), torch.ones(2)
    torch.testing.assert_close(torch.compile(function, fullgraph=True)(*inputs), function(*inputs))


@pytest.mark.slow
def test_inductor_still_compiles_for_the_cpu():
    assert torch.compile(lambda x: x * 3)(torch.ones(1)).item() == 3


@pytest.mark.parametrize("place", ["cuda", torch.device("cuda", 0), {"cpu": "cuda:0"}])
def test_files_load_to_the_device(place, tmp_path):
    from safetensors.torch import load_file, save_file

    torch.save(torch.arange(2), saved := io.BytesIO())
    save_file({"x": torch.arange(2)}, tmp_path / "x")
    loaded = torch.load(io.BytesIO(saved.getvalue()), place), load_file(tmp_path / "x", "cuda")["x"]
    assert [(x.device, x.tolist()) for x in loaded] == [(FIRST, [0, 1])] * 2


def test_data_parallel_divides_a_batch():
    model, x = nn.DataParallel(nn.Linear(2, 2)).cuda(), torch.randn(4, 2).cuda()
    torch.testing.assert_close(model(x), model.module(x))
    assert model.device_ids == [0, 1]


@pytest.mark.parametrize("activities", [None, [ProfilerActivity.CUDA]])
def test_the_profiler_shows_the_device(activities, tmp_path):
    torch.profiler._utils._init_for_cuda_graphs()
    with profile(activities=activities) as profiled:
        torch.ones(3).cuda().sum().item()
    assert "tpu::launch" in profiled.key_averages().table(sort_by="cuda_time_total")
    profiled.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [e["name"] for e in events if e.get("cat") == "kernel"] == ["tpu::launch(aten::sum)"]


@pytest.mark.parametrize("backend", ["nccl", "NCCL", "gloo", "cpu:gloo,cuda:nccl"])
def test_a_process_group_serves_the_device_under_the_name_that_it_was_given(backend, tmp_path):
    from torch.distributed import checkpoint
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    alone = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group(backend, device_id=torch.device("cuda", 0), **alone)
    try:
        assert dist.get_backend() == backend.lower()
        x = torch.ones(2, 2).cuda()
        for group in (None, dist.new_group([0]), dist.new_group(backend="gloo")):
            dist.all_reduce(x, group=group)
            dist.all_reduce(torch.ones(1), group=group)
        model = fully_shard(nn.Linear(2, 2).cuda(), mesh=init_device_mesh("cuda", (1,)))
        model(x).sum().backward()
        assert model.weight.grad.full_tensor().tolist() == [[2, 2], [2, 2]]
        checkpoint.save({"x": x}, checkpoint_id=tmp_path)
        checkpoint.load(loaded := {"x": x * 0}, checkpoint_id=tmp_path)
        assert torch.equal(loaded["x"], x)
        older = FullyShardedDataParallel(nn.Linear(2, 2), device_id=torch.device("cuda", 0))
        assert older(x).device == FIRST
    finally:
        dist.destroy_process_group()


def test_a_triton_kernel_is_refused_by_name():
    triton = pytest.importorskip("triton")

    @triton.jit
    def fused(x):
        pass

    tuned = triton.autotune([triton.Config({})], key=[])(fused)
    for kernel in (fused, tuned):
        with pytest.raises(NotImplementedError, match=r"Triton kernel .*fused needs a GPU.*Pallas"):
            kernel[(1,)](torch.ones(1).cuda())


EXTENSION = """
#include <Python.h>
__attribute__((section(".nv_fatbin"), used)) static const char kernels[] = "code for a GPU";
static PyObject* scan(PyObject* self, PyObject* x) { return PyLong_FromLong(1); }
static PyMethodDef functions[] = {{"scan", scan, METH_O}, {0}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "scans", 0, -1, functions};
PyMODINIT_FUNC PyInit_scans(void) { return PyModule_Create(&module); }
"""


def test_a_cuda_extension_is_refused_by_name(tmp_path, monkeypatch):
    with pytest.raises(NotImplementedError, match="CUDA extension blur needs a GPU"):
        cpp_extension.load("blur", [tmp_path / "blur.cpp", tmp_path / "blur.cu"])
    with pytest.raises(NotImplementedError, match="CUDA extension blur needs a GPU"):
        cpp_extension.load_inline("blur", "", "__global__ void blur() {}")

    library = torch.library.Library("extension", "DEF")
    library.impl(library.define("blur(Tensor x) -> Tensor"), lambda x: x, "CUDA")
    with pytest.raises(NotImplementedError, match=r"extension::blur .* only one for CUDA"):
        torch.ops.extension.blur(torch.ones(1).cuda())

    build = ["cc", "-shared", "-fPIC", "-I", sysconfig.get_path("include"), "-x", "c", "-"]
    subprocess.run([*build, "-o", tmp_path / "scans.so"], input=EXTENSION, text=True, check=True)
    monkeypatch.syspath_prepend(tmp_path)
    scans = importlib.import_module("scans")
    assert scans.scan(torch.ones(1)) == 1
    with pytest.raises(NotImplementedError, match=r"CUDA extension scans\.scan needs a GPU"):
        scans.scan([torch.ones(1).cuda()])


def test_a_module_of_the_users_is_reported_once(tmp_path, monkeypatch, capsys):
    (tmp_path / "layers.py").write_bytes(
        "# größer\r\ndef f(x):\r\n    return x.is_cuda\r\n".encode("utf-8-sig")
    )
    monkeypatch.syspath_prepend(tmp_path)
    importlib.reload(importlib.import_module("layers"))
    assert capsys.readouterr().err.count("layers.py:3: return x.is_cuda\n") == 1
    del sys.modules["layers"]
