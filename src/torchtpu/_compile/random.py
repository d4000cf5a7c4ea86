"""The ops by which a checkpointed region draws the same numbers twice. PyTorch's lack `tpu`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves


def _generator_for(args: Any, kwargs: dict[str, Any]) -> torch.Generator:
    tensors = (leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor))
    device = torch.device(kwargs.get("device") or next((t.device for t in tensors), "cpu"))
    if device.type == "cpu":
        return torch.default_generator
    module = torch.get_device_module(device)
    index = module.current_device() if device.index is None else device.index
    generator: torch.Generator = module.default_generators[index]
    return generator


def run_and_save_state(op: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    return _generator_for(args, kwargs).get_state(), op(*args, **kwargs)


def run_with_state(state: torch.Tensor, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    generator = _generator_for(args, kwargs)
    outer = generator.get_state()
    generator.set_state(state)
    try:
        return op(*args, **kwargs)
    finally:
        generator.set_state(outer)


STAND_INS: dict[str, Callable[..., Any]] = {
    "higher_order.run_and_save_rng_state": run_and_save_state,
    "higher_order.run_with_rng_state": run_with_state,
}
