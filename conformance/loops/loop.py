"""One seed's loop, and the failures that are injected into it."""

import contextlib
import dataclasses
import random
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from conformance.loops import plugin
from conformance.loops.lockstep import (
    Call,
    Lockstep,
    MismatchError,
    RaisedError,
    differing,
    is_injected,
)
from conformance.loops.world import (
    CACHE_ROWS,
    CHANGES,
    CLASSES,
    VOCABULARY,
    WIDTH,
    Batch,
    Habits,
    World,
    compiled,
)

STEPS = 6
# Calls are predicted from their third time on, and the fuzzer has launches merged as early.
SETTLING_STEPS = 4
BAD_DATA = "picks", "tokens", "row", "labels", "column"
DEVICE_FAULTS = "temporaries", "tensors", "options", "compiles", "launches"


def _sum_of_sorted_products(x: torch.Tensor) -> torch.Tensor:
    return (x @ x.T).sort().values.sum()


def exceed_memory(world: World) -> None:
    """Its tensors fit, and its temporaries fit nowhere."""
    if world.device == "cpu":
        raise IndexError("the CPU stands in for a device that is out of memory")
    world.total += compiled(_sum_of_sorted_products)(torch.ones(1 << 23, 1, device="tpu"))


def fill_memory(spare_bytes: int) -> torch.Tensor:
    """Return a tensor that leaves room for only so much more. It is never written."""
    fits, too_much = 0, torch.tpu.mem_get_info()[1] + 1
    while too_much - fits > 1:
        try:
            torch.empty(middle := (fits + too_much) // 2, dtype=torch.uint8, device="tpu")
            fits = middle
        except torch.OutOfMemoryError as error:
            # That is the error of an earlier call, which the loop must be given.
            if "temporaries" in str(error):
                raise
            too_much = middle
    return torch.empty(fits - spare_bytes, dtype=torch.uint8, device="tpu")


class Loop:
    def __init__(self, seed: int, faults: tuple[str, ...]) -> None:
        self.draws, self.faults = random.Random(seed), faults
        self.habits = Habits.draw(self.draws)
        self.both = Lockstep(World(self.habits, seed, "tpu"), World(self.habits, seed, "cpu"))
        self.loader, self.logger = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self.fault: str | None = None
        self.calls_to_fault = 0
        self.loader_may_raise = False

    def run(self) -> None:
        with self.loader, self.logger:
            try:
                # No failure may reach the calls that have made the world.
                self.both.call(World.synchronize)
                if self.habits.captures:
                    self.load()
                    self.both.call(World.whole_step)
                    self.both.call(World.capture)
                for _ in range(SETTLING_STEPS * self.habits.settles):
                    self.step()
                for _ in range(STEPS):
                    self.draw_fault()
                    with self.changed():
                        self.limit_memory()
                        self.step()
                    if self.both.is_armed or self.draws.random() < 0.1:
                        self.both.compare()
                self.both.compare()
            finally:
                self.both.disarm()
                # The next seed must not be given an error of this one's.
                for run in (lambda f: f(), lambda f: self.loader.submit(f).result()):
                    with contextlib.suppress(IndexError, RuntimeError):
                        run(torch.tpu.synchronize)

    def step(self) -> None:
        with contextlib.suppress(RaisedError):
            self.captured_step() if self.habits.captures else self.eager_step()

    @contextlib.contextmanager
    def changed(self) -> Iterator[None]:
        """Have a step of a steady loop do something else in one of its layers, now and then."""
        habits, models = self.habits, (self.both.ours.model, self.both.theirs.model)
        may_change = habits.settles and not habits.captures and not habits.compiles_model
        if not may_change or self.draws.random() < 0.5:
            yield
            return
        layer, change = self.draws.randrange(habits.layers - 1), self.draws.choice(CHANGES)
        if change in ("reference", "thread"):
            # A failure would rightly leave these void, where `cpu` has them.
            self.both.compare()
            self.fault = None
        self.both.log.append(f"another {change}")
        for model in models:
            model.changes, model.held = {layer: change}, []
        logged = len(self.both.log)
        yield
        if habits.limited:
            self.both.compare()
            if any(" raised " in line for line in self.both.log[logged:]):
                for model in models:
                    model.held = []
        ours, theirs = ({str(i): y.cpu() for i, y in enumerate(model.held)} for model in models)
        if differing(ours, theirs):
            raise MismatchError("a tensor that was held differs")
        for model in models:
            model.changes = {}

    def limit_memory(self) -> None:
        """Leave room for about as much as a step's activations, or much less."""
        habits = self.habits
        if not habits.limited or "thread" in self.both.ours.model.changes.values():
            return
        activations = 2 * habits.layers * habits.rows * WIDTH * 8
        spare = int(self.draws.uniform(0.3, 1.6) * activations) + self.draws.randrange(12_000)
        self.both.log.append(f"room for {spare} bytes")
        total = torch.tpu.get_device_properties().total_memory
        torch.tpu.set_per_process_memory_fraction((torch.tpu.memory_allocated() + spare) / total)
        self.both.arm(lambda: torch.tpu.set_per_process_memory_fraction(1.0))

    def draw_fault(self) -> None:
        is_due = self.draws.random() < 0.45
        self.fault = self.draws.choice(self.faults) if is_due else None
        calls = 4 if self.habits.captures else 4 + 4 * self.habits.micro_batches
        in_data = self.fault in BAD_DATA
        self.calls_to_fault = self.draws.randrange(self.habits.micro_batches if in_data else calls)

    def is_fault_due(self, kinds: tuple[str, ...]) -> str | None:
        if self.fault not in kinds:
            return None
        self.calls_to_fault -= 1
        return self.fault if self.calls_to_fault == -1 else None

    def draw_batch(self) -> Batch:
        draws = self.draws
        rows = self.habits.rows + (draws.randint(-1, 3) if self.habits.ragged else 0)
        batch = Batch(
            picks=draws.sample(range(rows), rows),
            tokens=[0, 1, *(draws.randrange(VOCABULARY) for _ in range(rows - 2))],
            row=draws.randrange(CACHE_ROWS),
            labels=[draws.randrange(CLASSES) for _ in range(rows)],
            column=draws.randrange(WIDTH),
        )
        field = self.is_fault_due(BAD_DATA)
        # A failure of the loader that nobody meets would make its good batches void, as it should.
        if field is None or (field == "picks" and self.both.is_skipping):
            return batch
        self.both.log.append(f"bad {field}")
        good = getattr(batch, field)
        return dataclasses.replace(batch, **{field: [*good[:-1], 99] if type(good) is list else 99})

    def load(self) -> None:
        batch = self.draw_batch()

        def load(world: World) -> None:
            world.load(batch)

        if not self.habits.loader:
            self.call(load)
        else:
            self.loader.submit(self.load_in_thread, load).result()
            self.loader_may_raise |= 99 in batch.picks
            with contextlib.suppress(IndexError, RuntimeError):
                load(self.both.theirs)
        self.call(World.take_batch)

    def load_in_thread(self, load: Call) -> None:
        """The loader never reads. It is given its error at a later batch, and then goes on."""
        try:
            load(self.both.ours)
        except Exception as error:
            if not (self.loader_may_raise and is_injected(error)):
                raise MismatchError(f"the loader raised {error!r}") from error
            self.loader_may_raise = False
            load(self.both.ours)

    def call(self, call: Call, *, ours: Call | None = None, is_whole: bool = False) -> None:
        both, fault = self.both, self.is_fault_due(DEVICE_FAULTS)
        if fault == "temporaries":
            both.call(exceed_memory)
        elif fault and not both.is_skipping:
            both.log.append(f"failing {fault}")
            ours = self.inject(fault, ours or call)
        both.call(call, ours=ours, is_whole=is_whole)
        if self.habits.logger and self.draws.random() < 0.15:
            self.logger.submit(self.log_weights).result()

    def inject(self, fault: str, call: Call) -> Call:
        """Arm a failure of the device, and return the call as it is then to be made."""
        after, count = self.draws.randrange(4), self.draws.choice([1, 2, 1 << 20, 1 << 20])
        ballast: list[torch.Tensor] = []

        def disarm() -> None:
            ballast.clear()
            plugin.refuse("launches", 0, 0)
            plugin.refuse("compiles", 0, 0)
            with contextlib.suppress(IndexError, RuntimeError):
                self.loader.submit(torch.tpu.synchronize).result()

        def short_of_memory(world: World) -> None:
            ballast.append(fill_memory(self.draws.choice([0, 100, 300, 1000])))
            try:
                call(world)
            finally:
                ballast.clear()

        def with_bad_option(world: World) -> None:
            with torch.tpu.compiler.custom_compiler_options({"xla_no_such_option": "1"}):
                call(world)

        self.both.arm(disarm)
        if fault in ("launches", "compiles"):
            plugin.refuse(fault, after, count)
            return call
        # A closure's step also loads batches, in another thread.
        if self.habits.closure and self.habits.loader:
            return call
        return short_of_memory if fault == "tensors" else with_bad_option

    def log_weights(self) -> None:
        """Another thread is given no error of the loop's, and sees no write that is void."""
        self.both.log.append("the logger reads")
        try:
            ours = {name: p.detach().cpu() for name, p in self.both.ours.model.state_dict().items()}
        except (IndexError, RuntimeError) as error:
            if self.both.is_armed and "is finished at the next use" in str(error):
                # These weights are the result of a step that the plugin goes on refusing.
                return
            raise MismatchError(f"the logger raised {error!r}") from error
        theirs = dict(self.both.theirs.model.state_dict())
        if not self.both.is_armed and (names := differing(ours, theirs)):
            raise MismatchError(f"the logger saw these differ: {names}")

    def find_gradients(self) -> None:
        habits = self.habits
        if not habits.zeroes_after_step:
            self.call(World.zero)
        for _ in range(habits.micro_batches):
            self.load()
            self.call(World.forward, is_whole=habits.compiles_model)
            self.call(World.backward)
            self.call(World.add_up)
        if habits.clips:
            if habits.scaler:
                self.call(World.unscale, is_whole=True)
            self.call(World.clip)

    def eager_step(self) -> None:
        step: Callable[[World], None] = World.step
        if self.habits.closure:

            def step(world: World) -> None:
                world.step(self.find_gradients)

        else:
            self.find_gradients()
        self.call(World.step, ours=step, is_whole=True)
        if self.habits.scaler:
            self.call(World.update_scale)
        if self.habits.zeroes_after_step:
            self.call(World.zero)
        self.end_step()

    def captured_step(self) -> None:
        self.load()
        self.call(World.replay, is_whole=True)
        self.call(World.add_up)
        self.end_step()

    def end_step(self) -> None:
        if self.habits.averages:
            self.call(World.update_average)
        if self.draws.random() < self.habits.reads:
            self.call(World.read)
