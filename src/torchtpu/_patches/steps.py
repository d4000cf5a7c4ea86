"""Wraps the steps of optimizers and scalers, so that each happens whole or not at all."""

import functools
from collections.abc import Callable
from typing import Any

from torchtpu import _runtime
from torchtpu._patching import patch
from torchtpu._steps import Step

_Function = Callable[..., Any]


def apply() -> None:
    _step_optimizers_whole.apply()
    _step_scalers_whole.apply()


def _state_of_optimizer(optimizer: Any) -> list[dict[Any, Any]]:
    """Only a step on `tpu` is undone, so only there may Python's state be."""
    groups = optimizer.param_groups
    if not any(p.device.type == "tpu" for group in groups for p in group["params"]):
        return []
    each_state = (state for state in optimizer.state.values() if isinstance(state, dict))
    return [*groups, optimizer.state, *each_state]


def _outside(step: Step, closure: _Function) -> _Function:
    def run_closure(*args: Any, **named: Any) -> Any:
        is_paused = step.pause()
        loss = closure(*args, **named)
        if is_paused:
            step.resume()
        return loss

    return run_closure


@patch(
    "torch.optim:Optimizer.profile_hook_step",
    otherwise="an optimizer may be left halfway through a step that fails",
)
def _step_optimizers_whole(add_hooks: _Function) -> Any:
    """PyTorch has hooks before and after a step, but none for a step that raises."""

    def add_hooks_around_whole(step_of: _Function) -> Any:
        @functools.wraps(step_of)
        def step_whole(optimizer: Any, *args: Any, **named: Any) -> Any:
            if not _runtime.was_started():
                return step_of(optimizer, *args, **named)
            step = Step(optimizer, _state_of_optimizer)
            if args and callable(args[0]):
                args = (_outside(step, args[0]), *args[1:])
            elif named.get("closure") is not None:
                named["closure"] = _outside(step, named["closure"])
            with step:
                return step_of(optimizer, *args, **named)

        return add_hooks(step_whole)

    return staticmethod(add_hooks_around_whole)


def _state_of_scaler(scaler: Any) -> list[dict[Any, Any]]:
    states = scaler._per_optimizer_states
    return [vars(scaler), states, *states.values()]


@patch(
    "torch.amp:GradScaler.step",
    "torch.amp:GradScaler.unscale_",
    "torch.amp:GradScaler._lazy_init_scale_growth_tracker",
    otherwise="a GradScaler may skip its unscaling after a step that fails",
    uses=tuple(
        f"torch.amp:GradScaler.{name}" for name in ("_enabled", "_device", "_per_optimizer_states")
    ),
)
def _step_scalers_whole(*methods: _Function) -> list[_Function]:
    """A scaler notes that it has unscaled the gradients before it learns that they are void."""
    return list(map(_scaling_whole, methods))


def _scaling_whole(method: _Function) -> _Function:
    @functools.wraps(method)
    def run_whole(scaler: Any, *args: Any, **named: Any) -> Any:
        if not scaler._enabled or scaler._device != "tpu":
            return method(scaler, *args, **named)
        # A fused optimizer is lent two tensors, which PyTorch takes back only if its step ends.
        borrower = getattr(named.get("optimizer", args and args[0]), "__dict__", {})
        lent = {"grad_scale", "found_inf"} - borrower.keys()
        try:
            with Step(scaler, _state_of_scaler):
                return method(scaler, *args, **named)
        finally:
            for name in lent:
                borrower.pop(name, None)

    return run_whole
