"""Train a DLRM on Criteo-style rows (a label, 13 counts and 26 categories), and report its AUC."""

import itertools
import math
import random
import zlib
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
import training
from criteo import CATEGORIES, COUNTS, Row, read_rows
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from training import InputError, Options, Task, say

PRESETS = {
    "small": {
        "rows": 500,
        "bottom": (32, 8),
        "top": (64,),
        "steps": 300,
        "batch": 256,
        "rate": 3e-3,
    },
    "criteo": {
        "rows": 500_000,
        "bottom": (512, 256, 64),
        "top": (1024, 1024, 512, 256),
        "steps": 5000,
        "batch": 8192,
        "rate": 1e-3,
    },
}


def parse(arguments: list[str] | None = None) -> Options:
    parser = training.new_parser("dlrm", __doc__)
    parser.add_argument("--data", type=Path, help="a TSV or CSV file; default: generated rows")
    parser.add_argument(
        "--rows", type=training.positive, help="hash each category to this many rows"
    )
    return training.parse(parser, PRESETS, arguments)


def perceptron(*widths: int) -> nn.Sequential:
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(a, b), nn.ReLU()) for a, b in itertools.pairwise(widths))
    )


class DLRM(nn.Module):
    def __init__(self, rows: int, bottom: tuple[int, ...], top: tuple[int, ...]) -> None:
        super().__init__()
        self.bags = nn.ModuleList(
            nn.EmbeddingBag(rows, bottom[-1], mode="sum") for _ in range(CATEGORIES)
        )
        for table in self.bags.parameters():
            nn.init.normal_(table, std=0.05)
        self.bottom = perceptron(COUNTS, *bottom)
        self.pairs = nn.Buffer(
            torch.triu_indices(CATEGORIES + 1, CATEGORIES + 1, 1), persistent=False
        )
        self.top = nn.Sequential(
            perceptron(bottom[-1] + self.pairs.shape[1], *top), nn.Linear(top[-1], 1)
        )

    def forward(self, counts: Tensor, categories: Tensor) -> Tensor:
        dense = self.bottom(counts)
        features = torch.stack(
            [dense, *(bag(categories[:, i, None]) for i, bag in enumerate(self.bags))], 1
        )
        products = (features @ features.mT)[:, self.pairs[0], self.pairs[1]]
        logits: Tensor = self.top(torch.cat([dense, products], 1))
        return logits.squeeze(1)


def generated_rows(count: int) -> Iterator[Row]:
    """A click is likelier with a large first count, and with an even first category."""
    draw = random.Random(0)
    for _ in range(count):
        values = [draw.randrange(20) for _ in range(COUNTS + CATEGORIES)]
        is_click = draw.gauss(0, 1) < (values[0] - 10) / 8 + (1 if values[COUNTS] % 2 == 0 else -1)
        yield float(is_click), list(map(float, values[:COUNTS])), list(map(str, values[COUNTS:]))


def read_data(options: Options) -> TensorDataset:
    counts, categories, labels = [], [], []
    for label, numbers, names in (
        read_rows(options.data) if options.data else generated_rows(20_000)
    ):
        labels.append(label)
        counts.append([math.log1p(max(number, 0)) for number in numbers])
        categories.append([zlib.crc32(name.encode()) % options.rows for name in names])
    if not labels:
        raise InputError(f"{options.data} has no rows")
    say(f"Training on {len(labels):,} rows of {options.data or 'generated data'}.")
    return TensorDataset(torch.tensor(counts), torch.tensor(categories), torch.tensor(labels))


def click_loss(model: nn.Module, counts: Tensor, categories: Tensor, labels: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(model(counts, categories), labels)


def prepare(options: Options) -> Task:
    data = read_data(options)
    return Task(DLRM(options.rows, options.bottom, options.top), data, click_loss)


def main() -> None:
    options = parse()
    task = prepare(options)
    aside = training.train_on_most(task, options)
    logits, labels = training.predict(task.model, aside, options)
    auc = (
        f"{roc_auc_score(labels, logits):.3f}"
        if labels.min() < labels.max()
        else "none, as all have one label"
    )
    say(f"AUC on {len(labels):,} held-out rows: {auc}")


if __name__ == "__main__":
    training.run_main(main)
