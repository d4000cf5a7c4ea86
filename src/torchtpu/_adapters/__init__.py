"""Teaches libraries the device, in one module for each framework.

An adapter is imported only once its library has been, and changes nothing for other devices.
"""

import wrapt

from torchtpu import _runtime


def register() -> None:
    """A hook must not name a module that may be the first to import torch.

    Such a module is only half made when this runs, and its hook would be called at once.
    """
    _when_imported("accelerate.state", "accelerate:adapt_state")
    _when_imported("accelerate.accelerator", "accelerate:adapt_accelerator")
    _when_imported("accelerate.checkpointing", "accelerate:adapt_checkpoints")
    _when_imported("accelerate.commands.launch", "accelerate:adapt_launcher")
    _when_imported("accelerate.launchers", "accelerate:adapt_notebooks")
    # Lightning is published as one package, and also as two.
    for fabric in ("lightning.fabric", "lightning_fabric"):
        _when_imported(f"{fabric}.connector", "lightning:adapt_fabric")
    for trainer in ("lightning.pytorch", "pytorch_lightning"):
        _when_imported(f"{trainer}.trainer.trainer", "lightning:adapt_trainer")
    # These may be the first to import torch, and need no adapter until the device is used.
    _runtime.when_started(_register_transformers)


def _register_transformers() -> None:
    _when_imported("transformers.trainer", "transformers:adapt_trainer")
    _when_imported("transformers.cache_utils", "transformers:adapt_caches")
    batching = "transformers.generation.continuous_batching.continuous_api"
    _when_imported(batching, "batching:adapt_batching")


def _when_imported(module: str, adapter: str) -> None:
    wrapt.register_post_import_hook(f"{__name__}.{adapter}", module)
