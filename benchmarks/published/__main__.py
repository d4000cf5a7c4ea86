"""Print the tables of docs/cost-model.md. Nothing is run on a device, and libtpu is not used."""

import argparse
import os
import re

from benchmarks.published.figures import SINGLE_OPS, WHOLE_MODELS, Figure
from benchmarks.tables import duration, header, row

GROUPS = {
    "Single ops": SINGLE_OPS,
    "Tuned on": WHOLE_MODELS[::2],
    "Held out": WHOLE_MODELS[1::2],
}


def size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def show(figure: Figure) -> None:
    ours = figure.estimate()
    pairs = [(duration, figure.seconds, ours.seconds)]
    if figure.bytes:
        pairs.append((size, figure.bytes, ours.bytes))
    for name, (unit, theirs, estimate) in zip((figure.name, "Its peak HBM"), pairs, strict=False):
        row(name, figure.source, unit(theirs), unit(estimate), f"{estimate / theirs:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", help="a regular expression for groups and figures")
    # libtpu's figures are of programs with plain attention. Whole runs are planned with splash.
    os.environ["TORCH_TPU_KERNELS"] = "portable"
    is_chosen = re.compile(parser.parse_args().k).search
    for group, figures in GROUPS.items():
        if chosen := [figure for figure in figures if is_chosen(f"{group}: {figure.name}")]:
            header(group, "Source", "Theirs", "Ours", "Ratio")
            for figure in chosen:
                show(figure)
