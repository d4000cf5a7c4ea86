"""Train a small GPT on `tpu`, then have SmolLM2 answer a prompt there."""

import argparse
from pydoc_data.topics import topics
from typing import Any

import torch
from gpt import GPT, Config, train_step
from tqdm import trange
from training import positive
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer


def train(device: str, steps: int) -> None:
    print("Training a GPT on the bytes of Python's built-in help text.")
    text = torch.tensor(list("".join(topics.values()).encode()))
    config = Config(layers=2, width=128, heads=4, length=64, vocabulary=256)
    model = GPT(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    windows, losses = text.unfold(0, config.length + 1, 1), []
    for _ in (progress := trange(steps, unit="step")):
        batch = windows[torch.randint(len(windows), (16,))].to(device)
        losses.append(train_step(model, optimizer, batch).item())
        schedule.step()
        progress.set_postfix(loss=f"{losses[-1]:.2f}", refresh=False)
    print(f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f}.\n")


def answer(device: str, question: str, tokens: int) -> None:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    prompt: Any = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}],
        add_generation_prompt=True,
        return_dict=True,
        return_tensors="pt",
    )
    print(f"Asking SmolLM2: {question}")
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    model.generate(**prompt.to(device), max_new_tokens=tokens, streamer=streamer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="tpu")
    parser.add_argument("--steps", type=positive, default=300)
    parser.add_argument("--prompt", default="What is the capital of France?")
    parser.add_argument("--tokens", type=positive, default=16, help="the longest answer")
    options = parser.parse_args()
    torch.manual_seed(0)
    train(options.device, options.steps)
    answer(options.device, options.prompt, options.tokens)
    if torch.device(options.device).type == "tpu":
        print("\ntorch.tpu.stats():", torch.get_device_module("tpu").stats())


if __name__ == "__main__":
    main()
