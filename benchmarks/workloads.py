"""The work that is timed, as plain PyTorch. benchmarks/twins has the same work in JAX."""

import contextlib
import dataclasses
import functools
import importlib
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from transformers import (
    AutoModelForCausalLM,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedModel,
    Qwen3MoeConfig,
)

from examples.gpt import GPT, Config

# A round does the work once, and returns a result that it has read to the host.
Round = Callable[[], Tensor]
# Such as torch.compile.
Wrapper = Callable[[Callable], Callable]


def unwrapped(function: Callable) -> Callable:
    return function


@dataclass(frozen=True, kw_only=True)
class Workload:
    name: str
    # The module in benchmarks/twins, if there is one.
    twin: str
    rounds: int
    warm_up_rounds: int = 4
    # A round's time is reported for each of its units: steps, tokens or ops.
    units: int = 1
    tolerance: float = 1e-3
    is_also_compiled: bool = True
    is_also_captured: bool = False
    meets_inductor: bool = True
    # For a quantised workload, the same work as it was. Its results are not compared.
    in_float32: "Workload | None" = None

    def start(self, device: str, wrap: Wrapper = unwrapped) -> Round:
        raise NotImplementedError

    def start_captured(self) -> Round:
        """Return a round that replays a graph on `tpu`."""
        raise NotImplementedError

    def start_with_inductor(self, device: str) -> Round:
        """Return a round under Inductor, with whatever changes to the script make it faster."""
        raise NotImplementedError


def trained(optimizer: torch.optim.Optimizer, loss_of_batch: Round) -> Round:
    def step() -> Tensor:
        optimizer.zero_grad()
        loss = loss_of_batch()
        loss.backward()
        optimizer.step()
        return loss.detach().cpu()

    return step


@dataclass(frozen=True, kw_only=True)
class GPTTraining(Workload):
    config: Config
    batch: int
    autocast: bool = False
    rate: float = 1e-4
    twin: str = "gpt"

    def model(self) -> GPT:
        torch.manual_seed(0)
        return GPT(self.config)

    def tokens(self) -> Tensor:
        torch.manual_seed(1)
        return torch.randint(self.config.vocabulary, (self.batch, self.config.length + 1))

    def loss(self, model: nn.Module, batch: Tensor) -> Tensor:
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=self.autocast):
            return F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())

    def start(self, device: str, wrap: Wrapper = unwrapped) -> Round:
        model, tokens = wrap(self.model().to(device)), self.tokens()
        optimizer = torch.optim.AdamW(model.parameters(), lr=self.rate)
        return trained(optimizer, lambda: self.loss(model, tokens.to(device)))

    def start_with_inductor(self, device: str) -> Round:
        model, tokens, loss = self.model().to(device), self.tokens(), torch.compile(self.loss)
        optimizer = torch.optim.AdamW(model.parameters(), lr=self.rate, fused=True)
        return trained(optimizer, lambda: loss(model, tokens.to(device)))


@dataclass(frozen=True, kw_only=True)
class ResNetTraining(Workload):
    rate: float = 1e-4
    twin: str = "resnet"

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return torchvision.models.resnet18()

    def batch(self) -> tuple[Tensor, Tensor]:
        torch.manual_seed(1)
        return torch.randn(8, 3, 96, 96), torch.arange(8)

    def start(self, device: str, wrap: Wrapper = unwrapped) -> Round:
        model, (images, labels) = wrap(self.model().to(device)), self.batch()
        optimizer = torch.optim.SGD(model.parameters(), lr=self.rate, momentum=0.9)
        return trained(
            optimizer, lambda: F.cross_entropy(model(images.to(device)), labels.to(device))
        )

    def start_with_inductor(self, device: str) -> Round:
        model = self.model().to(device, memory_format=torch.channels_last)
        images, labels = self.batch()
        images = images.contiguous(memory_format=torch.channels_last)
        loss = torch.compile(lambda images, labels: F.cross_entropy(model(images), labels))
        optimizer = torch.optim.SGD(model.parameters(), lr=self.rate, momentum=0.9, fused=True)
        return trained(optimizer, lambda: loss(images.to(device), labels.to(device)))


SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def smollm2() -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)


@dataclass(frozen=True, kw_only=True)
class Decoding(Workload):
    """Greedy `generate`. Its time includes the prompt's, which the twin's does not."""

    static_cache: bool
    prompt_lengths: tuple[int, ...]
    # The range that a prompt's tokens are drawn from.
    prompt_tokens: tuple[int, int] = (1000, 5000)
    slots: int = 128
    units: int = 32
    tolerance: float = 0
    twin: str = "llama"

    def model(self) -> PreTrainedModel:
        return smollm2()

    def prompt(self, index: int) -> Tensor:
        torch.manual_seed(index)
        length = self.prompt_lengths[index % len(self.prompt_lengths)]
        return torch.randint(*self.prompt_tokens, (1, length))

    def start(self, device: str, wrap: Wrapper = unwrapped) -> Round:
        model, rounds = self.model().to(device), itertools.count()
        model.forward = wrap(model.forward)
        # Every round must yield the same number of tokens.
        options = {"max_new_tokens": self.units, "eos_token_id": None, "disable_compile": True}
        if self.static_cache:
            options |= {"cache_implementation": "static", "max_cache_len": self.slots}

        def generate() -> Tensor:
            prompt = self.prompt(next(rounds)).to(device)
            tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
            return tokens.cpu()[0, -self.units :]

        return generate

    def start_with_inductor(self, device: str) -> Round:
        def compiled_after_prompt(forward: Callable) -> Callable:
            compiled = torch.compile(forward)

            # Compiling the prompt's one pass too would double the wait, and gain little.
            @functools.wraps(forward)
            def either(input_ids: Tensor, **others: object) -> object:
                return (compiled if input_ids.shape[1] == 1 else forward)(input_ids, **others)

            return either

        return self.start(device, compiled_after_prompt)


def compile_each(layers: Iterable[nn.Module]) -> None:
    """Equal layers that are compiled one by one share their code, which spares minutes."""
    for layer in layers:
        layer.compile()


def narrow_llama() -> LlamaForCausalLM:
    """Return a Llama so narrow that its arithmetic is nothing, and the host sets the pace."""
    torch.manual_seed(0)
    config = LlamaConfig(
        num_hidden_layers=20,
        hidden_size=16,
        intermediate_size=32,
        num_attention_heads=2,
        vocab_size=64,
    )
    return LlamaForCausalLM(config)


@dataclass(frozen=True, kw_only=True)
class NarrowLlamaTraining(Workload):
    twin: str = ""
    is_also_compiled: bool = False

    def training(self, model: nn.Module, device: str, fused: bool | None = None) -> Round:
        torch.manual_seed(1)
        tokens = torch.randint(model.config.vocab_size, (2, 8))

        def loss() -> Tensor:
            batch = tokens.to(device)
            return model(batch, labels=batch, use_cache=False).loss

        return trained(torch.optim.AdamW(model.parameters(), lr=1e-4, fused=fused), loss)

    def start(self, device: str, wrap: Wrapper = unwrapped) -> Round:
        return self.training(wrap(narrow_llama().to(device)), device)

    def start_with_inductor(self, device: str) -> Round:
        model = narrow_llama().to(device)
        compile_each(model.model.layers)
        return self.training(model, device, fused=True)


@dataclass(frozen=True, kw_only=True)
class NarrowLlamaDecoding(Decoding):
    prompt_tokens: tuple[int, int] = (3, 64)
    twin: str = ""
    units: int = 16
    is_also_compiled: bool = False
    meets_inductor: bool = False

    def model(self) -> PreTrainedModel:
        return narrow_llama().eval()


@dataclass(frozen=True, kw_only=True)
class EncoderTraining(Workload):
    """Twenty narrow encoder layers. They have no dropout, so that results can be compared."""

    rate: float = 1e-4
    twin: str = ""
    is_also_compiled: bool = False
    is_also_captured: bool = True

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return nn.Sequential(
            *(nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True) for _ in range(20))
        )

    def batch(self) -> tuple[Tensor, Tensor]:
        torch.manual_seed(1)
        return torch.randn(2, 8, 16), torch.randn(2, 8, 16)

    def training(self, model: nn.Module, device: str, fused: bool | None = None) -> Round:
        inputs, targets = self.batch()
        optimizer = torch.optim.AdamW(model.parameters(), lr=self.rate, fused=fused)
        return trained(optimizer, lambda: F.mse_loss(model(inputs.to(device)), targets.to(device)))

    def start(self, device: str, wrap: Wrapper = unwrapped) -> Round:
        return self.training(wrap(self.model().to(device)), device)

    def start_with_inductor(self, device: str) -> Round:
        model = self.model().to(device)
        compile_each(model.children())
        return self.training(model, device, fused=True)

    def start_captured(self) -> Round:
        model, batch = self.model().to("tpu"), self.batch()
        inputs, targets = (part.to("tpu") for part in batch)
        optimizer = torch.optim.AdamW(model.parameters(), lr=self.rate, capturable=True)

        def losses() -> Iterator[Tensor]:
            # The optimizer makes its state in its first step, which must come before the capture.
            yield trained(optimizer, lambda: F.mse_loss(model(inputs), targets))()
            optimizer.zero_grad()
            graph = torch.tpu.TPUGraph()
            with torch.tpu.graph(graph):
                loss = F.mse_loss(model(inputs), targets)
                loss.backward()
                optimizer.step()
            while True:
                # The other contenders upload their batch at each step too.
                inputs.copy_(batch[0])
                targets.copy_(batch[1])
                graph.replay()
                yield loss.detach().cpu()

        return losses().__next__


def with_gradients(output: Tensor, inputs: list[Tensor]) -> Tensor:
    """Run a backward pass, and return a number that depends on all of its results."""
    gradients = torch.autograd.grad(output.square().sum(), inputs)
    return torch.stack([gradient.abs().mean() for gradient in gradients]).cpu()


@dataclass(frozen=True, kw_only=True)
class CausalAttention(Workload):
    length: int
    twin: str = ""
    warm_up_rounds: int = 2
    is_also_compiled: bool = False
    meets_inductor: bool = False

    def at(self, length: int) -> "CausalAttention":
        return dataclasses.replace(self, length=length)

    def inputs(self, device: str) -> list[Tensor]:
        torch.manual_seed(0)
        tensors = (torch.randn(1, heads, self.length, 64) for heads in (8, 2, 2))
        return [tensor.to(device).requires_grad_() for tensor in tensors]

    def start(self, device: str, wrap: Wrapper = unwrapped) -> Round:
        inputs, attend = self.inputs(device), wrap(F.scaled_dot_product_attention)
        return lambda: with_gradients(attend(*inputs, is_causal=True, enable_gqa=True), inputs)


@dataclass(frozen=True, kw_only=True)
class ExpertsTraining(Workload):
    """A Qwen3 mixture of experts. Each step has new tokens, and so routes them anew."""

    twin: str = ""
    is_also_compiled: bool = False
    meets_inductor: bool = False

    def start(self, device: str, wrap: Wrapper = unwrapped) -> Round:
        torch.manual_seed(0)
        config = Qwen3MoeConfig(
            num_hidden_layers=2,
            hidden_size=128,
            moe_intermediate_size=128,
            num_experts=16,
            num_experts_per_tok=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=32,
            vocab_size=2048,
        )
        model = wrap(AutoModelForCausalLM.from_config(config).to(device))

        def loss() -> Tensor:
            batch = torch.randint(config.vocab_size, (4, 128)).to(device)
            return model(batch, labels=batch).loss

        return trained(torch.optim.AdamW(model.parameters(), lr=1e-4), loss)


@dataclass(frozen=True, kw_only=True)
class Chain(Workload):
    twin: str = "chain"

    @property
    def links(self) -> int:
        return self.units // 5

    def operands(self) -> tuple[Tensor, Tensor]:
        torch.manual_seed(0)
        return torch.rand(8, 8), torch.rand(8, 8)

    def start(self, device: str, wrap: Wrapper = unwrapped) -> Round:
        start, other = (tensor.to(device) for tensor in self.operands())

        @wrap
        def chain(x: Tensor) -> Tensor:
            for _ in range(self.links):
                x = ((x + other) * 0.5).tanh().t() - other
            return x

        return lambda: chain(start).cpu()


@dataclass(frozen=True, kw_only=True)
class ExampleTraining(Workload):
    """An example at its default size, loading its data included."""

    example: str
    twin: str = ""
    warm_up_rounds: int = 3
    # The examples' own rates amplify rounding, until two runs on the CPU disagree.
    rate: float = 1e-6
    is_also_compiled: bool = False
    meets_inductor: bool = False

    def start(self, device: str, wrap: Wrapper = unwrapped) -> Round:
        sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
        module, training = map(importlib.import_module, (self.example, "training"))
        options = module.parse([f"--device={device}", f"--rate={self.rate}"])
        with contextlib.redirect_stdout(None):
            steps = training.Training(module.prepare(options), options).steps()
        return lambda: next(steps).cpu()


SMALL_GPT = GPTTraining(
    name="GPT step",
    config=Config(layers=4, width=256, heads=4, length=128, vocabulary=2048),
    batch=8,
    rounds=30,
)
GPT2 = GPTTraining(
    name="GPT-2 small step",
    config=Config(layers=12, width=768, heads=12, length=1024, vocabulary=50257),
    batch=16,
    autocast=True,
    rounds=20,
    tolerance=1e-2,
)
NARROW_LLAMA = NarrowLlamaTraining(name="Narrow Llama step", rounds=30)
NARROW_ENCODER = EncoderTraining(name="Narrow encoder step", rounds=30)
ATTENTION = CausalAttention(name="Causal attention", length=8192, rounds=5)
WORKLOADS = [
    SMALL_GPT,
    ResNetTraining(name="ResNet-18 step", rounds=20, tolerance=1e-2),
    Decoding(name="SmolLM2 token, static cache", static_cache=True, prompt_lengths=(8,), rounds=6),
    Decoding(
        name="SmolLM2 token, default `generate`",
        static_cache=False,
        prompt_lengths=(9, 16, 12, 10, 15, 11, 14, 13, 17, 8),
        is_also_compiled=False,
        meets_inductor=False,
        rounds=6,
    ),
    NARROW_LLAMA,
    NarrowLlamaDecoding(
        name="Narrow Llama token", static_cache=False, prompt_lengths=(8,), rounds=15
    ),
    NARROW_ENCODER,
    ATTENTION,
    ExpertsTraining(name="Qwen3-MoE step", rounds=30),
    Chain(name="Small op", units=1000, rounds=200, is_also_compiled=False, meets_inductor=False),
    *(
        ExampleTraining(name=f"Example {name}", example=name, rounds=6)
        for name in ("llama", "qwen", "resnet", "dlrm", "mingpt", "unet")
    ),
]
