"""Train a GPT on the bytes of a text file, and sample from it."""

from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
import training
from gpt import GPT, Config
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from training import InputError, Options, Task, say

PRESETS = {
    "small": {"config": Config(2, 128, 4, 64, 256), "steps": 400, "batch": 16, "rate": 3e-3},
    "gpt2": {"config": Config(12, 768, 12, 1024, 50257), "steps": 5000, "batch": 8, "rate": 3e-4},
}


def parse(arguments: list[str] | None = None) -> Options:
    parser = training.new_parser("mingpt", __doc__)
    parser.add_argument("--data", type=Path, help="default: the text of Python's built-in help")
    parser.add_argument("--prompt", default="The ", help="how the sample begins")
    parser.add_argument("--tokens", type=training.positive, default=200, help="its length in bytes")
    return training.parse(parser, PRESETS, arguments)


def next_byte_loss(model: nn.Module, window: Tensor) -> Tensor:
    tokens = window.long()
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def prepare(options: Options) -> Task:
    text = (training.read_text(options.data) if options.data else "".join(topics.values())).encode()
    if len(text) <= options.config.length:
        raise InputError(
            f"{options.data} has {len(text)} bytes, but needs over {options.config.length}"
        )
    say(f"Training on {len(text):,} bytes of {options.data or 'the built-in help of Python'}.")
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(
        0, options.config.length + 1, 1
    )
    return Task(GPT(options.config), TensorDataset(windows), next_byte_loss)


@torch.no_grad()
def sample(model: nn.Module, options: Options) -> str:
    text = bytearray((options.prompt or "\n").encode())
    for _ in range(options.tokens):
        # Attention is causal, so padding on the right changes nothing, and keeps one shape.
        context = text[-options.config.length :]
        tokens = torch.tensor([list(context.ljust(options.config.length))], device=options.device)
        logits = model(tokens)[0, len(context) - 1, :256]
        text.append(int(torch.multinomial((logits / 0.7).softmax(0), 1)))
    return text.decode(errors="replace")


def main() -> None:
    options = parse()
    task = prepare(options)
    training.Training(task, options).run()
    say(f"A sample:\n{sample(task.model, options)}")


if __name__ == "__main__":
    training.run_main(main)
