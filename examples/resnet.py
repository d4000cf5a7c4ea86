"""Train a ResNet on a folder that has a subfolder of images for each class, or classify images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
import training
from images import find_images, read_image
from PIL import Image
from sklearn.datasets import load_digits
from timm.data import ImageNetInfo, create_transform, resolve_model_data_config
from torch import Tensor
from training import InputError, Options, Task, say

PRESETS = {
    "small": {"model": "resnet18.a1_in1k", "size": 32, "steps": 60, "batch": 32, "rate": 1e-3},
    "resnet50": {
        "model": "resnet50.a1_in1k",
        "size": 224,
        "steps": 5000,
        "batch": 128,
        "rate": 1e-3,
    },
}


def parse(arguments: list[str] | None = None) -> Options:
    parser = training.new_parser("resnet", __doc__)
    add = parser.add_argument
    add(
        "--classify",
        type=Path,
        nargs="+",
        metavar="IMAGE",
        help="with ImageNet's weights; no training",
    )
    add("--data", type=Path, help="default: the UCI handwritten digits that come with scikit-learn")
    add("--model", help="a name in timm")
    add("--size", type=training.positive, help="the side of a training image, in pixels")
    add("--pretrained", action="store_true", help="train from ImageNet's weights")
    return training.parse(parser, PRESETS, arguments)


class Labelled:
    def __init__(
        self, images: Sequence[Path | Image.Image], labels: list[int], transform: Any
    ) -> None:
        self.images, self.labels, self.transform = images, labels, transform

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image = self.images[index]
        pixels = self.transform(read_image(image) if isinstance(image, Path) else image)
        return pixels, torch.tensor(self.labels[index])


def read_data(options: Options) -> Labelled:
    transform = create_transform(options.size, crop_pct=1.0)
    if options.data is None:
        say("Training on the UCI handwritten digits, as scikit-learn ships them.")
        digits = load_digits()
        images = [Image.fromarray(15 * image).convert("RGB") for image in digits.images]
        return Labelled(images, digits.target.tolist(), transform)
    paths = find_images(options.data)
    names = [path.relative_to(options.data).parts for path in paths]
    if loose := [name[0] for name in names if len(name) == 1]:
        raise InputError(f"{options.data / loose[0]} has no class: put it in a subfolder")
    classes = {name: label for label, name in enumerate(sorted({name[0] for name in names}))}
    say(f"Training on {len(paths)} images. The classes are, in order: {', '.join(classes)}")
    return Labelled(paths, [classes[name[0]] for name in names], transform)


def prepare(options: Options) -> Task:
    data = read_data(options)
    model = timm.create_model(options.model, options.pretrained, num_classes=max(data.labels) + 1)
    return Task(model, data, lambda model, x, y: F.cross_entropy(model(x), y))


def classify(options: Options) -> None:
    paths = [
        p for path in options.classify for p in (find_images(path) if path.is_dir() else [path])
    ]
    model = timm.create_model(options.model, pretrained=True).to(options.device).eval()
    data = Labelled(paths, [0] * len(paths), create_transform(**resolve_model_data_config(model)))
    if options.compile:
        model.compile()
    chances, labels = training.predict(model, data, options)[0].softmax(1).max(1)
    names = ImageNetInfo()
    for path, chance, label in zip(paths, chances.tolist(), labels.tolist(), strict=True):
        say(f"{path}: {names.index_to_description(label)} ({chance:.0%})")


def main() -> None:
    options = parse()
    if options.classify:
        return classify(options)
    task = prepare(options)
    aside = training.train_on_most(task, options)
    logits, labels = training.predict(task.model, aside, options)
    accuracy = (logits.argmax(1) == labels).float().mean()
    say(f"Accuracy on {len(labels)} held-out images: {accuracy:.1%}")


if __name__ == "__main__":
    training.run_main(main)
