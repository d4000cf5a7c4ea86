"""Makes each call on both devices, and holds `tpu` to the rule for failure."""

import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from conformance.loops.plugin import REFUSAL
from conformance.loops.world import State, World

Call = Callable[[World], object]


class MismatchError(Exception):
    """`tpu` has broken the rule."""


class RaisedError(Exception):
    """`tpu` has raised as it may, so the loop gives up its present step."""


@functools.cache
def _cpu_thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1)


def is_injected(error: Exception) -> bool:
    if isinstance(error, IndexError | torch.OutOfMemoryError):
        return True
    causes = REFUSAL, "xla_no_such_option", "out of bounds", "out of DATA bounds", "out of range"
    return isinstance(error, RuntimeError) and any(cause in str(error) for cause in causes)


def differing(ours: State, theirs: State) -> list[str]:
    return [
        name
        for name in sorted(ours.keys() | theirs.keys())
        if name not in ours
        or name not in theirs
        or not torch.allclose(ours[name].double(), theirs[name].double(), rtol=1e-4, atol=1e-5)
    ]


@dataclass
class Made:
    """A call that may be the failing one, with the state of `cpu` around it."""

    call: Call
    is_whole: bool
    before: State
    scaler_was_midway: bool
    after: State


class Lockstep:
    def __init__(self, ours: World, theirs: World) -> None:
        self.ours, self.theirs = ours, theirs
        self.log: list[str] = []
        self.is_skipping = False
        """`cpu` has raised, and `tpu` has yet to."""
        self.disarms: list[Callable[[], None]] = []
        self.made: list[Made] = []
        """The calls since `tpu` was last known to have no failure."""

    def call(self, call: Call, *, ours: Call | None = None, is_whole: bool = False) -> None:
        """Make a call on both. `ours` may take its place on `tpu`."""
        raised = None
        try:
            (ours or call)(self.ours)
        except (RaisedError, MismatchError):
            raise
        except Exception as error:
            if not is_injected(error):
                raise MismatchError(f"{call.__name__} raised {error!r}") from error
            raised = error
        self.log.append(call.__name__ + (f" raised {type(raised).__name__}" if raised else ""))
        if not self.is_skipping:
            self._on_cpu(call, is_whole)
        elif raised is None and self._changes_python(call):
            self.theirs.reset_scaler() if call is World.update_scale else call(self.theirs)
        if raised:
            self._recover(raised)
            raise RaisedError
        if call in (World.read, World.synchronize) and not self.is_armed:
            self.require_no_failure(call.__name__)

    def require_no_failure(self, name: str) -> None:
        if self.is_skipping:
            raise MismatchError(f"cpu has raised, and tpu's {name} has not")

    def _changes_python(self, call: Call) -> bool:
        """Nothing can undo these, so `cpu` does not skip them."""
        drops_gradients = call is World.zero and not self.ours.habits.zeroes_in_place
        return drops_gradients or call is World.update_scale

    def _on_cpu(self, call: Call, is_whole: bool) -> None:
        before = self.made[-1].after if self.made else self.theirs.state()
        was_midway = self.theirs.scaler_is_midway()
        try:
            # Any optimizer's step gives its thread the error of `tpu`, so `cpu` has its own thread.
            _cpu_thread().submit(call, self.theirs).result()
        except (IndexError, RuntimeError) as error:
            if not is_injected(error):
                raise
            self.is_skipping = True
            if is_whole:
                self.theirs.restore(before)
        self.made.append(Made(call, is_whole, before, was_midway, self.theirs.state()))

    def _recover(self, raised: Exception) -> None:
        if self.is_armed:
            self.disarm()
            is_midway = self._find_failing_call()
        elif self.is_skipping:
            is_midway = self.theirs.scaler_is_midway()
        else:
            raise MismatchError(f"tpu raised {raised!r}, and cpu did not")
        # On any device, a loop that fails between two calls to its scaler has to reset that.
        self.theirs.reset_scaler()
        if is_midway:
            self.ours.reset_scaler()
        self.is_skipping, self.made = False, []

    @property
    def is_armed(self) -> bool:
        """Whether the device may fail at a call that only the outcome will tell."""
        return bool(self.disarms)

    def arm(self, disarm: Callable[[], None]) -> None:
        self.disarms.append(disarm)

    def disarm(self) -> None:
        while self.disarms:
            self.disarms.pop()()

    def _find_failing_call(self) -> bool:
        """Give `cpu` the state that it would have had the failing call raised, or else raise.

        No call writes a tensor twice, so a call that is not whole leaves each as it was either
        before or after it.
        """
        state, is_later_reset, drops_gradients = self.read(self.ours), False, False
        closest: list[str] | None = None
        for made in reversed(self.made):
            if made is not self.made[-1] and self._changes_python(made.call):
                is_later_reset |= made.call is World.update_scale
                drops_gradients |= made.call is World.zero
            expected = dict(made.before)
            if not made.is_whole:
                for name in set(differing(state, expected)) & made.after.keys():
                    expected[name] = made.after[name]
            if drops_gradients:
                expected = {k: v for k, v in expected.items() if not k.startswith("gradient")}
            if not (names := differing(state, expected)):
                self.theirs.restore(expected)
                return made.scaler_was_midway and not is_later_reset
            closest = min(closest or names, names, key=len)
        raise MismatchError(f"no failing call would have left these as they are: {closest}")

    def read(self, world: World) -> State:
        state = {}
        for name, tensor in world.tensors().items():
            try:
                state[name] = tensor.cpu()
            except (IndexError, RuntimeError) as error:
                raise MismatchError(f"{name} cannot be read: {error!r}") from error
        return state

    def compare(self) -> None:
        """Wait for the error, if one is due, and then compare every tensor."""
        with contextlib.suppress(RaisedError):
            self.call(World.synchronize)
        self.disarm()
        if names := differing(self.read(self.ours), self.theirs.state()):
            raise MismatchError(f"these differ: {names}")
        self.made = []
