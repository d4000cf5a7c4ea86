"""What happens when a release of PyTorch lacks a name that is patched."""

import inspect
import json

import pytest
import torch
from parity import run_python, run_script

from torchtpu import _patches, _patching, _runtime
from torchtpu._commands import staging
from torchtpu._patching import Patch


class Target:
    def __init__(self):
        self._factor = 2

    @staticmethod
    def double(x):
        return 2 * x


def tripling(*names, only_with=None, uses=()):
    def replace(*originals):
        made = [lambda x: 3 * x] * len(originals)
        return made if len(made) > 1 else made[0]

    targets, uses = (tuple(f"{__name__}:{name}" for name in each) for each in (names, uses))
    return Patch(targets, replace, "it doubles", only_with, uses)


def test_every_patch_fits_the_installed_packages_and_has_its_parameters_listed():
    result = run_script(
        """
        import pkgutil, torch
        from torchtpu import _adapters, _patches, _patching
        print(*_adapters.declare_all(), *_patches.problems(), sep="\\n")
        for target in {*_patches.targets()} - {*_patching.PARAMETERS, *_patching._replacements}:
            if parameters := _patching.parameters_of(pkgutil.resolve_name(target)):
                print("_parameters.json lacks", target, parameters)
        """
    )
    assert (result.returncode, result.stdout.strip()) == (0, ""), result.stderr


@pytest.fixture
def listed(monkeypatch):
    monkeypatch.setitem(_patching.PARAMETERS, f"{__name__}:Target.double", "x *")
    torch.tpu.init()


@pytest.mark.usefixtures("listed")
@pytest.mark.parametrize(
    "changed", [lambda y: 0, lambda x, y: 0, lambda w=0, x=0: 0, lambda *, x: 0, 0]
)
def test_a_patch_whose_target_is_called_otherwise_is_skipped_with_a_warning(changed, monkeypatch):
    monkeypatch.setattr(Target, "double", changed)
    with pytest.warns(UserWarning, match="Target.double have changed, so it doubles"):
        tripling("Target.double").apply()
    assert Target.double is changed


@pytest.mark.usefixtures("listed")
def test_a_call_with_a_new_optional_parameter_goes_to_the_original(monkeypatch):
    monkeypatch.setattr(Target, "double", lambda x, plus=0: 2 * x + plus)
    tripling("Target.double").apply()
    assert Target.double(1) == 3
    with pytest.warns(UserWarning, match="new parameters, so it doubles"):
        assert Target.double(1, plus=5) == 7


def test_a_patch_checks_the_attributes_that_it_uses():
    assert tripling("Target.double", uses=["Target._factor"]).problem() is None
    assert "Target._gone, so" in tripling("Target.double", uses=["Target._gone"]).problem()


def test_a_newer_torch_gets_a_notice(monkeypatch):
    assert _runtime.untested_torch() is None
    monkeypatch.setattr(torch, "__version__", "3.0.0.dev1+cpu")
    assert "3.0.0.dev1+cpu is newer than" in _runtime.untested_torch()


SPOILING = """
import contextlib, io, json, os, pkgutil, sys, traceback, warnings
import torch

def spoil_and_check(target, removes):
    module, _, path = target.partition(":")
    owner, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{owner}")
    if not removes:
        setattr(owner, name, type("Changed", (), {"__init__": lambda self, unforeseen: None}))
    elif name in vars(owner) and name != "__init__" and owner is not torch.Tensor:
        delattr(owner, name)
        if hasattr(owner, name):
            return
    else:
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        import torchtpu
        torch.ones(2, requires_grad=True).sum().item()
    assert not [each for each in caught if "torchtpu" in str(each.message)]
    from torchtpu._commands import doctor
    try:
        raise AssertionError(doctor._patched())
    except doctor._LimitationError as error:
        assert target.partition(":")[2] in str(error), error

targets = json.loads(os.environ["TARGETS"])
for target in targets:
    pkgutil.resolve_name(target)
for target, has_parameters in targets.items():
    for removes in (True, False)[: 1 + has_parameters]:
        if not os.fork():
            try:
                spoil_and_check(target, removes)
            except BaseException:
                print(target, removes, traceback.format_exc(-2), flush=True)
            os._exit(0)
        os.wait()
"""


@pytest.mark.slow
def test_with_any_name_gone_or_changed_a_cpu_script_works_and_doctor_names_it():
    listing = run_python("-m", "torchtpu", "doctor", "--patches").stdout.splitlines()
    known = run_script(
        "import torch; from torchtpu import _adapters, _patches; "
        "_adapters.declare_all(); print(*_patches.targets())"
    ).stdout.split()
    assert {target.replace(":", ".") for target in known} <= {*listing}
    # Python could import nothing without its loaders' methods.
    known = [target for target in known if not target.startswith("importlib.")]
    targets = json.dumps({target: target in _patching.PARAMETERS for target in known})
    result = run_script(SPOILING, TARGETS=targets, TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    assert (result.returncode, result.stdout) == (0, ""), result.stdout + result.stderr


def test_a_patch_for_a_block_is_undone_even_by_an_error():
    def fail_within():
        with tripling("Target.double").applied() as is_applied:
            raise KeyError(is_applied, Target.double(1))

    with pytest.raises(KeyError, match="True, 3"):
        fail_within()
    assert Target().double(1) == 2


def test_a_patch_with_one_name_gone_changes_nothing():
    patch = tripling("Target.double", "Gone.double")
    with patch.applied() as is_applied:
        assert (is_applied, Target.double(1)) == (False, 2)
    assert patch.problem() == f"there is no {__name__}.Gone.double, so it doubles"


def test_nothing_is_lost_where_there_is_nothing_to_patch():
    patch = tripling("Gone.double", only_with="no_such_package")
    patch.require()
    assert patch.problem() is None


def test_the_device_works_without_the_private_names_and_doctor_lists_them():
    result = run_script(
        """
        import torch
        del torch._tensor_str._tensor_str, torch._TorchCompileInductorWrapper
        del torch.autograd.profiler.profile._start_trace, torch.nn.parallel._functions._streams
        del torch.distributed.distributed_c10d._new_process_group_helper
        from torchtpu.__main__ import main
        print(torch.ones(2, device="tpu").sum().item(), flush=True)
        raise SystemExit(main(["doctor"]))
        """,
        TORCH_DEVICE_BACKEND_AUTOLOAD="0",
    )
    assert (result.returncode, result.stdout[:4]) == (0, "2.0\n"), result.stderr
    assert "WARN   Patches" in result.stdout
    assert result.stdout.count("there is no torch.") == 5
    assert "torch.compile needs backend=" in result.stdout


def test_a_graph_is_not_cached_if_the_cache_cannot_be_redirected(monkeypatch):
    from torch._dynamo.utils import counters
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache

    monkeypatch.delattr(AOTAutogradCache, "_write_to_local_cache")
    counters.clear()
    assert torch.compile(lambda x: x * 5)(torch.ones(1, device="tpu")).item() == 5
    assert not [name for name in counters["aot_autograd"] if "cache" in name]
    assert "keeps no graphs on disk" in _patches.redirect_graph_cache.problem()


def test_a_compile_leaves_pytorchs_cache_as_it_was():
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
    from torch._inductor import codecache

    def state():
        store = inspect.getattr_static(AOTAutogradCache, "_write_to_local_cache")
        return store, codecache.torch_key, torch._functorch.config.bundled_autograd_cache

    before = state()
    torch.compile(lambda x: x * 7)(torch.ones(1, device="tpu"))
    assert state() == before


def test_a_dry_plan_is_refused_if_a_saver_cannot_be_stopped(monkeypatch, tmp_path):
    monkeypatch.delattr(torch, "save")
    with pytest.raises(RuntimeError, match=r"no torch\.save.*might overwrite your checkpoints"):
        staging.go_dry(tmp_path)


def test_a_staged_script_is_one_rank_of_many_and_saves_nothing(tmp_path, tmp_path_factory):
    result = run_script(
        f"""
        import pathlib, torch, torch.distributed as dist, torch.distributed.checkpoint as checkpoint
        from torchtpu._commands import staging
        staging.go_dry(pathlib.Path({str(tmp_path_factory.mktemp("scratch"))!r}))
        staging.SimulatedJob(4)
        from safetensors.torch import save_file
        state, path = dict(x=torch.rand(3, device="tpu")), {str(tmp_path / "saved")!r}
        torch.save(state, path)
        save_file(state, path)
        checkpoint.save(state, checkpoint_id=path + "-sharded")
        checkpoint.async_save(state, checkpoint_id=path + "-sharded").result()
        dist.init_process_group("gloo")
        dist.all_reduce(state["x"])
        print(dist.get_world_size(), dist.get_backend())
        """,
        HF_HUB_CACHE=str(tmp_path_factory.mktemp("downloads")),
    )
    assert (result.stdout, result.stderr.count("is skipped")) == ("4 tpu_dist\n", 4), result.stderr
    assert not list(tmp_path.iterdir())
