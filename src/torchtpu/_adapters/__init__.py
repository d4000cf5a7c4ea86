"""Teaches libraries the device, in one module for each framework.

An adapter is imported only once its library has been, and changes nothing for other devices.
"""

import importlib
import importlib.util

import wrapt

from torchtpu import _runtime

# Each adapter is called once the module that it is listed under has been imported. None of these
# may be the first to import torch, since its hook would be called while it is only half made.
_AT_IMPORT = {
    "accelerate.state": "accelerate:adapt_state",
    "accelerate.accelerator": "accelerate:adapt_accelerator",
    "accelerate.checkpointing": "accelerate:adapt_checkpoints",
    "accelerate.commands.launch": "accelerate:adapt_launcher",
    "accelerate.launchers": "accelerate:adapt_notebooks",
    # Lightning is published as one package, and also as two.
    "lightning.fabric.connector": "lightning:adapt_fabric",
    "lightning_fabric.connector": "lightning:adapt_fabric",
    "lightning.pytorch.trainer.trainer": "lightning:adapt_trainer",
    "pytorch_lightning.trainer.trainer": "lightning:adapt_trainer",
}
# These may be the first to import torch, and need no adapter until the device is used.
_AT_START = {
    "transformers.trainer": "transformers:adapt_trainer",
    "transformers.cache_utils": "transformers:adapt_caches",
    "transformers.generation.continuous_batching.continuous_api": "batching:adapt_batching",
}


def register() -> None:
    _when_imported(_AT_IMPORT)
    _runtime.when_started(lambda: _when_imported(_AT_START))


def _when_imported(adapters: dict[str, str]) -> None:
    for module, adapter in adapters.items():
        wrapt.register_post_import_hook(f"{__name__}.{adapter}", module)


def declare_all() -> list[str]:
    """Declare the patches for each library that is installed, and say which could not be."""
    problems = []
    for module, adapter in (_AT_IMPORT | _AT_START).items():
        if importlib.util.find_spec(module.partition(".")[0]):
            try:
                importlib.import_module(module)
                importlib.import_module(f"{__name__}.{adapter.partition(':')[0]}")
            except ImportError as error:
                problems.append(f"{module} cannot be adapted: {error}")
    return problems
