"""Makes the step of an optimizer or a scaler happen whole or not at all.

Go undoes what a step has written on the device. What it has changed in Python, such as a count of
steps, is noted here, and put back if the step raises or Go later finds that it could not run.
"""

import gc
import itertools
import operator
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._compile import _disable_dynamo

from torchtpu import _runtime, _world
from torchtpu._shim import shim

_ABSENT: Any = object()
_ids = itertools.count(1)
_ops = torch.ops.torchtpu


class Changes:
    """What a step has done to some dicts, and to the lists and CPU numbers that they hold."""

    def __init__(self, dicts: list[dict[Any, Any]]) -> None:
        self.earlier = [(each, each.copy()) for each in dicts]
        values = [value for each in dicts for value in each.values()]
        self.lists = [(value, value.copy()) for value in values if type(value) is list]
        self.numbers = [
            (value, value.item())
            for value in values
            if type(value) is torch.Tensor and value.is_cpu and value.numel() == 1
        ]

    def narrow(self) -> None:
        """Forget what the step has left alone, since the script may go on to change or free it."""
        self.lists = [pair for pair in self.lists if not _are_same(*pair)]
        self.numbers = [pair for pair in self.numbers if pair[0].item() != pair[1]]
        self.earlier = [
            (now, _differences(now, then))
            for now, then in self.earlier
            if not _are_same(now.values(), then.values())
        ]

    def undo(self) -> None:
        for now, then in self.earlier:
            now.update(then)
            for key in [key for key, value in then.items() if value is _ABSENT]:
                del now[key]
        for items, earlier in self.lists:
            items[:] = earlier
        for tensor, number in self.numbers:
            tensor.detach().fill_(number)


def _are_same(left: Any, right: Any) -> bool:
    return len(left) == len(right) and all(map(operator.is_, left, right))


def _differences(now: dict[Any, Any], then: dict[Any, Any]) -> dict[Any, Any]:
    earlier = {key: then.get(key, _ABSENT) for key in (*then, *now)}
    return {key: value for key, value in earlier.items() if now.get(key, _ABSENT) is not value}


class _Thread(threading.local):
    def __init__(self) -> None:
        self.open: Step | None = None
        # For each optimizer or scaler, the ids and changes of its steps that may yet be undone.
        self.ended: weakref.WeakKeyDictionary[object, list[tuple[int, Changes]]]
        self.ended = weakref.WeakKeyDictionary()


_thread = _Thread()


class Step:
    """A block whose calls count as one. Within another step, it is a part of that one.

    Dynamo must not trace the methods, which therefore split a compiled step from its surroundings.
    """

    def __init__(self, owner: Any, dicts_of: Callable[[Any], list[dict[Any, Any]]]) -> None:
        self.owner, self.dicts_of = owner, dicts_of
        self.is_optimizers = isinstance(owner, torch.optim.Optimizer)
        self.changes: list[tuple[object, Changes]] = []
        self.id = 0

    @_disable_dynamo
    def __enter__(self) -> None:
        if not _runtime.is_started():
            return
        if self.is_optimizers:
            _require_capturable(self.owner)
        outer = _thread.open
        if outer is None:
            self._begin()
        elif self.is_optimizers and not outer.is_optimizers:
            # A scaler's step ends with its optimizer's, so that hooks after that see it done.
            self.id, self.changes, _thread.open = outer.id, outer.changes, self
        (_thread.open or self).changes.append((self.owner, Changes(self.dicts_of(self.owner))))

    def _begin(self) -> None:
        self.id = next(_ids)
        _ops.begin_step(self.id)
        _thread.open = self

    @_disable_dynamo
    def pause(self) -> bool:
        """Leave the step for a closure, unless it has already written to a tensor."""
        is_paused = _thread.open is self and bool(_ops.pause_step(self.id)[0])
        if is_paused:
            _thread.open = None
        return is_paused

    @_disable_dynamo
    def resume(self) -> None:
        self._begin()

    @_disable_dynamo
    def __exit__(self, kind: object, *_: object) -> None:
        if _thread.open is not self:
            return
        try:
            if kind is not None:
                undo(self.id, has_gradients=False)
                if _ops.abandon_step(self.id)[0]:
                    _drop_void_gradients()
                return
            end = _ops.end_optimizer_step if self.is_optimizers else _ops.end_step
            oldest, has_collectives = end(self.id)
        finally:
            # The device is at work by now, and need not wait for this.
            _thread.open = None
            self.file_changes()
        for steps in _thread.ended.values():
            steps[:] = [step for step in steps if 0 < oldest <= step[0]]
        if self.is_optimizers and not has_collectives:
            _world.refuse_training_apart()

    def file_changes(self) -> None:
        """Put what the step has changed so far where `undo` finds it."""
        for owner, changes in self.changes:
            changes.narrow()
            _thread.ended.setdefault(owner, []).append((self.id, changes))
        self.changes.clear()


def _require_capturable(optimizer: torch.optim.Optimizer) -> None:
    # PyTorch 2.14 makes this check only for their own devices.
    if shim().torchtpu_is_capturing() and not all(
        group.get("capturable", True) for group in optimizer.param_groups
    ):
        raise RuntimeError(
            f"{type(optimizer).__name__} needs capturable=True to step within a graph on tpu, "
            "or every replay would count as the same step."
        )


def undo(first_step: int, has_gradients: bool) -> None:
    """Put back what void calls have changed in Python. The shim calls this before it raises."""
    if first_step and _thread.open:
        # The open step is void too, and must be undone before those that it follows.
        _thread.open.file_changes()
    undone = []
    for steps in _thread.ended.values() if first_step else ():
        undone += [step for step in steps if step[0] >= first_step]
        steps[:] = [step for step in steps if step[0] < first_step]
    for _, changes in sorted(undone, key=operator.itemgetter(0))[::-1]:
        changes.undo()
    # Autocast keeps its casts of the weights until its block ends, and those may be void.
    torch.clear_autocast_cache()
    if has_gradients:
        _drop_void_gradients()


def _all_tensors() -> list[torch.Tensor]:
    """Find them in one call of C, so that no other thread runs while all objects are referenced.

    Python raises SystemError in a thread that is building a tuple if it has another reference.
    """
    objects: list[Any] = []
    listing = map(objects.extend, map(gc.get_objects, [None]))
    tensors = itertools.compress(objects, map(torch.Tensor.__subclasscheck__, map(type, objects)))
    clearing = map(list.clear, [objects])
    found: list[Any] = list(itertools.chain(listing, tensors, clearing))
    return found[1:-1]


def _drop_void_gradients() -> None:
    """Take from each leaf the gradient that a void backward pass gave it.

    A loop that accumulates would otherwise add every later batch to it. Autograd keeps no list of
    leaves, and a failure is rare enough to look through all objects.
    """
    leaves, gradients = [], []
    with torch._C.DisableTorchFunction():
        for each in _all_tensors():
            if each.is_leaf and each.grad is not None:
                # A DTensor holds this rank's part.
                gradient = getattr(each.grad, "_local_tensor", each.grad)
                if type(gradient) is torch.Tensor and gradient.device.type == "tpu":
                    leaves.append(each)
                    gradients.append(gradient._values() if gradient.is_sparse else gradient)
        with torch.no_grad():
            for leaf in itertools.compress(leaves, _ops.find_void(gradients)):
                leaf.grad = None
