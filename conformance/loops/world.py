"""One loop's model, optimizer and other tensors on one device, and the calls that it makes."""

import copy
import dataclasses
import functools
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY, WIDTH, CLASSES, CACHE_ROWS = 6, 4, 3, 8
CHANGES = "branch", "size", "stride", "number", "hook", "reference", "thread"
State = dict[str, torch.Tensor]

# A large epsilon keeps an optimizer from blowing up the rounding of a gradient that is zero.
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "sgd": functools.partial(torch.optim.SGD, lr=0.05, weight_decay=0.1),
    "momentum": functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9),
    "adamw": functools.partial(torch.optim.AdamW, lr=0.05, eps=1e-2, weight_decay=0.1),
    "rmsprop": functools.partial(torch.optim.RMSprop, lr=0.01, eps=1e-2, momentum=0.5),
}


@dataclass(frozen=True)
class Habits:
    optimizer: str
    form: str
    """How the optimizer goes through the parameters: "foreach", "fused" or "loop"."""
    layers: int
    micro_batches: int
    zeroes_in_place: bool
    zeroes_after_step: bool
    closure: bool
    scaler: bool
    clips: bool
    averages: bool
    ragged: bool
    computes_indices: bool
    """The tokens come from floats, so the host cannot settle their checks."""
    loader: bool
    logger: bool
    compiles_model: bool
    compiles_optimizer: bool
    captures: bool
    reads: float
    """The share of steps whose loss is read."""
    settles: bool = False
    """The loop becomes steady before anything fails, and some of its later steps differ."""
    limited: bool = False
    """Its activations outweigh its weights, and its steps run under random limits on memory."""

    @staticmethod
    def draw(draws: random.Random) -> "Habits":
        def maybe(chance: float) -> bool:
            return draws.random() < chance

        optimizer, captures = draws.choice(list(OPTIMIZERS)), maybe(0.15)
        forms = ["foreach", "loop"] + ["fused"] * (optimizer == "adamw")
        is_eager, closure, compiles_model = not captures, maybe(0.25), maybe(0.1)
        habits = Habits(
            optimizer=optimizer,
            form=draws.choice(forms),
            layers=draws.choice([1, 1, 1, 5]),
            micro_batches=draws.choice([1, 1, 2, 3]) if is_eager else 1,
            zeroes_in_place=maybe(0.3),
            zeroes_after_step=is_eager and maybe(0.4),
            closure=is_eager and closure,
            scaler=is_eager and not closure and maybe(0.3),
            clips=maybe(0.3),
            averages=maybe(0.3),
            ragged=is_eager and not compiles_model and maybe(0.15),
            computes_indices=maybe(0.3),
            loader=maybe(0.25),
            logger=maybe(0.25),
            compiles_model=is_eager and compiles_model,
            compiles_optimizer=is_eager and not closure and maybe(0.03),
            captures=captures,
            reads=draws.choice([0, 0.3, 1]),
        )
        # With fewer layers a step would have no launches to merge.
        if maybe(0.4):
            habits = dataclasses.replace(habits, settles=True, layers=5)
        if maybe(0.4):
            layers = draws.choice([5, 9, 14])
            habits = dataclasses.replace(habits, limited=True, layers=layers, loader=False)
        return habits

    @property
    def rows(self) -> int:
        return 48 if self.limited else 4


class Model(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.embedding, self.norm = nn.Embedding(VOCABULARY, WIDTH), nn.BatchNorm1d(WIDTH)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(layers - 1))
        self.head = nn.Linear(WIDTH, CLASSES)
        self.cache = nn.Buffer(torch.zeros(CACHE_ROWS, WIDTH))
        self.changes: dict[int, str] = {}
        """What the present step does otherwise, by layer."""
        self.held: list[torch.Tensor] = []

    def forward(self, tokens: torch.Tensor, row: torch.Tensor) -> torch.Tensor:
        """Like a cache of keys, the buffer is written in part and then read whole."""
        x = self.norm(self.embedding(tokens))
        self.cache.index_copy_(0, row, x[:1].detach())
        x = x + self.cache.mean(0)
        for index, layer in enumerate(self.layers):
            if (change := self.changes.get(index)) == "thread":
                with ThreadPoolExecutor(1) as thread:
                    x = x + thread.submit(self.run_layer, layer, x, None).result()
            else:
                x = x + self.run_layer(layer, x, change)
        return x

    def run_layer(self, layer: nn.Module, x: torch.Tensor, change: str | None) -> torch.Tensor:
        if change == "size":
            x = x[:1]
        elif change == "stride":
            x = x.t().contiguous().t()
        y: torch.Tensor = layer(x) * (0.25 if change == "number" else 0.5)
        if change == "hook":
            y.register_hook(lambda grad: 2 * grad)
        elif change == "reference":
            self.held.append(y.detach())
        return y.sin() if change == "branch" else y.tanh()


def loss_of(
    model: Model, tokens: torch.Tensor, row: torch.Tensor, labels: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    hidden = model(tokens, row)
    return F.cross_entropy(model.head(hidden), labels), hidden


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False)


@dataclass(frozen=True)
class Batch:
    """Data on the host. Each field can make one call fail."""

    picks: list[int]
    """The loader looks the tokens up by these."""
    tokens: list[int]
    row: int
    labels: list[int]
    column: int
    """A hook looks this up in the backward pass."""


class World:
    def __init__(self, habits: Habits, seed: int, device: str) -> None:
        self.habits, self.device, is_ours = habits, device, device == "tpu"
        torch.manual_seed(seed)
        self.model = Model(habits.layers).to(device, torch.float64)
        self.parameters = list(self.model.parameters())
        self.average = [p.detach().clone() for p in self.parameters]
        self.total = torch.zeros((), dtype=torch.float64, device=device)
        options: dict[str, bool] = {"foreach": habits.form == "foreach"}
        if habits.form == "fused":
            options = {"fused": True}
        if is_ours and habits.captures and habits.optimizer in ("adamw", "rmsprop"):
            options["capturable"] = True
        self.optimizer = OPTIMIZERS[habits.optimizer](self.parameters, **options)
        self.scaler = torch.amp.GradScaler(device, 256, growth_interval=2, enabled=habits.scaler)
        self.loss_of = compiled(loss_of) if is_ours and habits.compiles_model else loss_of
        self.stepper: Callable[..., Any] = self.optimizer.step
        if is_ours and habits.compiles_optimizer:
            self.stepper = torch.compile(self.optimizer.step)
        self.inputs: list[torch.Tensor] = []
        self.loaded: list[torch.Tensor] = []
        self.graph: Any = None

    def load(self, batch: Batch) -> None:
        def upload(values: list[int]) -> torch.Tensor:
            if self.habits.computes_indices:
                return torch.tensor(values, dtype=torch.float64).to(self.device).long()
            return torch.tensor(values).to(self.device)

        self.loaded = []
        tokens = upload(batch.tokens).index_select(0, upload(batch.picks))
        self.loaded = [tokens, upload([batch.row]), upload(batch.labels), upload([batch.column])]

    def take_batch(self) -> None:
        """A graph reads the tensors that it was captured with."""
        if not self.loaded:
            raise IndexError("the loader has failed")
        if self.habits.captures and self.inputs:
            for static, loaded in zip(self.inputs, self.loaded, strict=True):
                static.copy_(loaded)
        else:
            self.inputs = [loaded + 0 for loaded in self.loaded]

    def zero(self) -> None:
        self.optimizer.zero_grad(set_to_none=not self.habits.zeroes_in_place)

    def forward(self) -> None:
        *inputs, column = self.inputs
        self.loss, hidden = self.loss_of(self.model, *inputs)
        if not self.habits.compiles_model:
            hidden.register_hook(lambda grad: grad + 0 * grad.index_select(1, column))

    def backward(self) -> None:
        self.scaler.scale(self.loss).backward()

    def unscale(self) -> None:
        self.scaler.unscale_(self.optimizer)

    def clip(self) -> None:
        nn.utils.clip_grad_norm_(self.parameters, 0.5)

    def step(self, closure: Callable[[], None] | None = None) -> None:
        if self.habits.scaler:
            self.scaler.step(self.optimizer)
        else:
            self.stepper(*[closure] * (closure is not None))

    def update_scale(self) -> None:
        self.scaler.update()

    def update_average(self) -> None:
        with torch.no_grad():
            torch._foreach_lerp_(self.average, self.parameters, 0.25)

    def add_up(self) -> None:
        self.total += self.loss.detach()

    def read(self) -> None:
        self.loss.item()

    def synchronize(self) -> None:
        if self.device == "tpu":
            torch.tpu.synchronize()

    def whole_step(self) -> None:
        self.zero()
        self.forward()
        self.backward()
        if self.habits.clips:
            self.clip()
        self.step()

    def capture(self) -> None:
        if self.device == "tpu":
            self.graph = torch.tpu.TPUGraph()
            with torch.tpu.graph(self.graph):
                self.whole_step()

    def replay(self) -> None:
        self.graph.replay() if self.graph else self.whole_step()

    def tensors(self) -> State:
        """Return every tensor that outlasts a step, by name. A graph's gradients are its own."""
        named = {**self.model.state_dict(keep_vars=True), "total": self.total}
        for index, parameter in enumerate(self.parameters):
            named[f"average {index}"] = self.average[index]
            named[f"gradient {index}"] = None if self.habits.captures else parameter.grad
            for name, value in self.optimizer.state.get(parameter, {}).items():
                named[f"state {index} {name}"] = value
        if self.habits.scaler:
            named |= {"scale": self.scaler._scale, "growth": self.scaler._growth_tracker}
        return {name: value.detach() for name, value in named.items() if value is not None}

    def state(self) -> State:
        return {name: value.to("cpu", copy=True) for name, value in self.tensors().items()}

    def restore(self, state: State) -> None:
        """Give a world on the CPU an earlier state."""
        state = copy.deepcopy(state)
        self.optimizer.state.clear()
        for index, parameter in enumerate(self.parameters):
            if not self.habits.captures:
                parameter.grad = state.get(f"gradient {index}")
            for name in state:
                if name.startswith(prefix := f"state {index} "):
                    self.optimizer.state[parameter][name.removeprefix(prefix)] = state[name]
        if self.habits.scaler:
            self.scaler._scale, self.scaler._growth_tracker = (
                state.get("scale"),
                state.get("growth"),
            )
        for name, tensor in self.tensors().items():
            tensor.copy_(state[name])

    def scaler_is_midway(self) -> bool:
        states = self.scaler._per_optimizer_states.values() if self.habits.scaler else ()
        return any(state["stage"].name != "READY" for state in states)

    def reset_scaler(self) -> None:
        if self.habits.scaler:
            self.scaler._per_optimizer_states.clear()
