"""Makes the device Lightning's accelerator "tpu", for Trainer and for Fabric.

The accelerator goes into Lightning's own registry. The patches cover the places where Lightning
takes "tpu" to mean torch_xla, or any other device to be the CPU or CUDA. Trainer and Fabric have
classes of the same names, in packages that go by two names each, so most code here is told which.
"""

import functools
import importlib
import importlib.util
import operator
import os
import queue
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any, ClassVar

import torch

from torchtpu import _aliases, _ranks
from torchtpu._host import ranks_for_host
from torchtpu._patching import patch
from torchtpu.tpu import devices, memory, random

_Function = Callable[..., Any]
_OFFSET_KEY = "tpu_generator_offset"


class _Accelerator:
    """The methods of Lightning's Accelerator, which each package has its own copy of."""

    misfit: ClassVar[str | None]
    """Why this release of Lightning cannot use the device, if it cannot."""

    def __init__(self) -> None:
        if self.misfit:
            raise RuntimeError(self.misfit)

    def setup_device(self, device: torch.device) -> None:
        devices.set_device(device)

    def teardown(self) -> None:
        """Memory goes back to the plugin as soon as a tensor is freed, so nothing is left to do."""

    def get_device_stats(self, device: devices.Device) -> dict[str, Any]:
        return memory.memory_stats(device)

    @classmethod
    def parse_devices(cls, asked: int | str | list[int]) -> int:
        if str(asked).strip() == "-1":
            return cls.auto_device_count()
        if str(asked).strip().isdecimal():
            return int(str(asked))
        if isinstance(asked, list | tuple) and list(asked) == list(range(len(asked))):
            return len(asked)
        raise ValueError(
            f"devices={asked!r} is not a number of ranks. On tpu, give Lightning the number, and "
            "choose the chips with TPU_VISIBLE_CHIPS."
        )

    @staticmethod
    def get_parallel_devices(count: int) -> list[torch.device]:
        """Each rank sees only its own chip."""
        return [torch.device("tpu", 0)] * count

    @staticmethod
    def auto_device_count() -> int:
        if torch.distributed.is_torchelastic_launched():
            return int(os.environ["LOCAL_WORLD_SIZE"])
        return ranks_for_host()

    is_available = staticmethod(devices.is_available)

    @staticmethod
    def name() -> str:
        return "tpu"


def adapt_fabric(connector: ModuleType) -> None:
    _adapt(
        connector.__name__.removesuffix(".connector"),
        "ACCELERATOR_REGISTRY",
        "connector:_Connector",
        {"strategies:DDPStrategy._determine_ddp_device_ids": _give_ddp_no_device},
    )


def adapt_trainer(trainer: ModuleType) -> None:
    checkpoints = "trainer.connectors.checkpoint_connector:_CheckpointConnector"
    _adapt(
        trainer.__name__.removesuffix(".trainer.trainer"),
        "AcceleratorRegistry",
        "trainer.connectors.accelerator_connector:_AcceleratorConnector",
        {
            "strategies:DDPStrategy.determine_ddp_device_ids": _give_ddp_no_device,
            "trainer.setup:_log_device_info": _announce_the_device,
            f"{checkpoints}.dump_checkpoint": _save_the_generator,
            f"{checkpoints}.restore_training_state": _restore_the_generator,
        },
    )


def _uses_torch_xla() -> bool:
    is_wanted = os.environ.get("USE_TORCH_XLA", "1").upper() in ("1", "ON", "YES", "TRUE")
    return is_wanted and importlib.util.find_spec("torch_xla") is not None


def _adapt(package: str, registry_name: str, connector: str, own: dict[str, _Function]) -> None:
    """Adapt one package, whose connector reads a script's arguments. It alone needs `own`."""
    accelerators = importlib.import_module(f"{package}.accelerators")
    registry = getattr(accelerators, registry_name)
    holder = registry["tpu"]["accelerator"].__name__ if "tpu" in registry else None
    if holder not in (None, "XLAAccelerator") or _uses_torch_xla():
        return
    fabric = "lightning.fabric" if "." in package else "lightning_fabric"
    patch(
        f"{fabric}.accelerators.xla:_XLA_AVAILABLE",
        otherwise="Lightning raises under `torchtpu run`",
    )(_deny_torch_xla).apply()
    replacements = {
        f"{connector}._set_parallel_devices_and_init_accelerator": _forget_the_name,
        f"{connector}._choose_strategy": _place_a_single_process,
        f"{connector}._check_and_init_precision": _autocast_on_tpu,
        "strategies.launchers.multiprocessing:_MultiProcessingLauncher.launch": _launch_anew,
        "strategies:Strategy.setup_environment": _tell_the_runtime_its_place,
        **own,
    }
    launcher = "strategies.launchers.multiprocessing:_MultiProcessingLauncher"
    uses = [f"{connector}._accelerator_flag", f"{connector}._parallel_devices"]
    uses += [f"{launcher}.{name}" for name in ("_strategy", "_start_method", "_wrapping_function")]
    patches = patch(
        *(f"{package}.{target}" for target in replacements),
        otherwise='Lightning cannot use tpu, and runs only with accelerator="cpu"',
        uses=tuple(f"{package}.{name}" for name in uses),
    )(lambda *originals: list(map(operator.call, replacements.values(), originals)))
    patches.apply()
    # The class is put in Lightning's module so that it can be pickled, as "ddp_spawn" requires.
    members = {"misfit": patches.complaint(), "__module__": accelerators.__name__}
    accelerator = type("TorchTPUAccelerator", (_Accelerator, accelerators.Accelerator), members)
    setattr(accelerators, accelerator.__name__, accelerator)
    registry.register("tpu", accelerator, description="torchtpu-go", override=True)
    # This one stands alone, so that "auto" too raises if the others do not fit.
    patch(
        f"{package}.{connector}._choose_auto_accelerator",
        otherwise='Lightning takes accelerator="auto" to mean the CPU',
    )(_prefer_tpu_to_cpu).apply()


def _deny_torch_xla(requirement: Any) -> Any:
    """Lightning would take our stand-in for the real package. Its modules share this object."""
    requirement.available = False
    return requirement


def _prefer_tpu_to_cpu(choose: Callable[[], str]) -> object:
    return staticmethod(lambda: "tpu" if (chosen := choose()) == "cpu" else chosen)


def _forget_the_name(make_accelerator: _Function) -> _Function:
    """The connector chooses torch_xla's strategies for the name "tpu", but not for an instance."""

    def make(connector: Any) -> None:
        connector._accelerator_flag = _aliases.renamed(connector._accelerator_flag)
        make_accelerator(connector)
        if isinstance(connector.accelerator, _Accelerator):
            connector._accelerator_flag = connector.accelerator

    return make


def _place_a_single_process(choose_strategy: _Function) -> _Function:
    """With one process, the connector puts any accelerator that is not a GPU on the CPU."""

    def choose(connector: Any) -> Any:
        strategy = choose_strategy(connector)
        if isinstance(connector.accelerator, _Accelerator) and not isinstance(strategy, str):
            return type(strategy)(device=connector._parallel_devices[0])
        return strategy

    return choose


def _autocast_on_tpu(make_precision: _Function) -> _Function:
    """Mixed precision would autocast for CUDA, and so leave the model in float32."""

    def make(connector: Any) -> Any:
        if not isinstance(connector.accelerator, _Accelerator):
            return make_precision(connector)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*GradScaler is enabled, but CUDA")
            plugin = make_precision(connector)
        if type(plugin).__name__ == "MixedPrecision" and plugin.device == "cuda":
            return type(plugin)(plugin.precision, "tpu")
        return plugin

    return make


def _launch_anew(launch: _Function) -> _Function:
    """In a notebook Lightning forks its ranks, and the device does not work in a fork."""

    @functools.wraps(launch)
    def launch_ranks(launcher: Any, function: _Function, *args: Any, **named: Any) -> Any:
        strategy = launcher._strategy
        if launcher._start_method == "spawn" or not isinstance(strategy.accelerator, _Accelerator):
            return launch(launcher, function, *args, **named)
        # Only Trainer's launcher takes a trainer, and only it has results to recover.
        trainer = named.pop("trainer", None)
        leading = [trainer] if hasattr(launcher, "_recover_results_in_main_process") else []
        task = launcher, [*leading, function, args, named]
        output = _ranks.launch(_run_as_rank, task, strategy.num_processes)[0]
        if trainer is None:
            return output
        launcher._recover_results_in_main_process(output, trainer)
        return output.trainer_results

    return launch_ranks


def _run_as_rank(rank: int, launcher: Any, arguments: list[Any]) -> Any:
    results: queue.SimpleQueue[Any] = queue.SimpleQueue()
    # The notebook's process may have chosen a port of its own, at which no store is listening.
    vars(launcher._strategy.cluster_environment)["_main_port"] = int(os.environ["MASTER_PORT"])
    launcher._wrapping_function(rank, *arguments, results)
    return None if results.empty() else results.get()


def _tell_the_runtime_its_place(set_up: _Function) -> _Function:
    """A rank finds its chip by torchrun's variables, which other launchers do not all set."""

    @functools.wraps(set_up)
    def set_up_rank(strategy: Any) -> None:
        if isinstance(strategy.accelerator, _Accelerator) and hasattr(strategy, "parallel_devices"):
            os.environ.setdefault("LOCAL_RANK", str(strategy.local_rank))
            os.environ.setdefault("LOCAL_WORLD_SIZE", str(len(strategy.parallel_devices)))
        set_up(strategy)

    return set_up_rank


def _give_ddp_no_device(device_ids: _Function) -> _Function:
    """Given device ids, the strategy makes a CUDA stream. It moves each batch itself anyway."""
    return lambda strategy: None if strategy.root_device.type == "tpu" else device_ids(strategy)


def _announce_the_device(announce: _Function) -> _Function:
    """Trainer would say that no TPU is in use."""

    def announce_ours(trainer: Any) -> None:
        if isinstance(trainer.accelerator, _Accelerator):
            say = announce.__globals__["rank_zero_info"]
            say(f"Using the device tpu, in {trainer.num_devices} process(es) on this host")
        else:
            announce(trainer)

    return announce_ours


def _save_the_generator(dump: _Function) -> _Function:
    """Lightning saves no generator, so a resumed run would draw its first dropout masks again.

    Only the first rank's checkpoint is written, and the others may have seeds of their own. So it
    holds just the generator's offset, which is the same on all ranks that run the same ops.
    """

    @functools.wraps(dump)
    def dump_with_offset(connector: Any, *rest: Any, **named: Any) -> Any:
        checkpoint = dump(connector, *rest, **named)
        if isinstance(connector.trainer.accelerator, _Accelerator):
            checkpoint[_OFFSET_KEY] = random.default_generator().get_offset()
        return checkpoint

    return dump_with_offset


def _restore_the_generator(restore: _Function) -> _Function:
    @functools.wraps(restore)
    def restore_with_offset(connector: Any) -> None:
        restore(connector)
        offset = connector._loaded_checkpoint.get(_OFFSET_KEY)
        is_ours = isinstance(connector.trainer.accelerator, _Accelerator)
        if is_ours and offset is not None and connector.trainer.state.fn == "fit":
            random.default_generator().set_offset(offset)

    return restore_with_offset
