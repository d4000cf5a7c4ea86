"""Decides whether what `tpu` did is something that a correct device could do.

Most results have the bits of the CPU's. For the others we sample correct devices, by running the
program on the CPU under `Latitude`. A value that every sample agrees on must be matched bit for
bit, and one that they disagree on must lie close to their range. So the tolerance of each element
comes from its own conditioning, and it is zero after exact ops.
"""

import dataclasses
import re

import torch

from conformance.fuzz.latitude import BITS, Latitude, UndefinedError
from conformance.fuzz.program import Program
from conformance.fuzz.running import Outcome, Raised, load

# More samples can only excuse more, so we stop at the first count that explains the result.
SAMPLE_COUNTS = (0, 3, 12, 48, 192)


@dataclasses.dataclass(frozen=True)
class Mismatch:
    kind: str
    """A failure is shrunk only to another of its kind."""
    description: str
    assertion: str = ""
    """What should hold of the results, which are named `tpu` and `cpu`."""


def check(program: Program, counts: tuple[int, ...] = SAMPLE_COUNTS) -> Mismatch | None:
    run = load(program)
    samples, actual = [run("cpu")], run("tpu")
    if program.compile_options and compare(actual, samples):
        # Capturing a graph changes some strides, and turns some missing gradients into zeros.
        samples.append(load(program, only_capture=True)("cpu"))
    for count in counts:
        while len(samples) <= count:
            with Latitude(len(samples) - 1):
                samples.append(run("cpu"))
        mismatch = compare(actual, samples)
        if not mismatch or any(is_undefined(sample) for sample in samples):
            return None
    return mismatch


def is_undefined(outcome: Outcome) -> bool:
    return isinstance(outcome, Raised) and outcome.kind == UndefinedError.__name__


def compare(actual: Outcome, samples: list[Outcome]) -> Mismatch | None:
    """Compare with samples of correct outcomes, of which the first is the CPU's own."""
    expected = samples[0]
    if isinstance(actual, Raised):
        if any(isinstance(x, Raised) and _is_same_error(actual, x) for x in samples):
            return None
        description = f"tpu raises {actual.kind}: {actual.message}"
        if isinstance(expected, Raised):
            return Mismatch("exception", f"{description}; cpu raises {expected.kind}")
        return Mismatch(f"raises {actual.kind}", description)
    finished = [sample for sample in samples if not isinstance(sample, Raised)]
    if isinstance(expected, Raised) and not finished:
        return Mismatch("exception", f"only cpu raises {expected.kind}: {expected.message}")
    if all(list(actual) != list(sample) for sample in finished):
        description = f"tpu gives {list(actual)}, and cpu {list(finished[0])}"
        return Mismatch("results", description, "list(tpu) == list(cpu)")
    for name, (layout, values) in actual.items():
        alike = [x[name][1] for x in finished if name in x and x[name][0] == layout]
        if not alike:
            wanted = next(x[name][0] for x in finished if name in x)
            description = f"{name} is laid out as {layout}, not {wanted}"
            return Mismatch("layout", description, f"tpu[{name!r}][0] == cpu[{name!r}][0]")
        if mismatch := _compare_values(name, values, torch.stack(alike)):
            return mismatch
    return None


def _is_same_error(actual: Raised, expected: Raised) -> bool:
    # The reference manual says that a bad index is an IndexError, where the CPU's type varies.
    is_bad_index = re.search("out of (range|bounds|DATA bounds)", expected.message)
    return actual.kind == expected.kind or (actual.kind == "IndexError" and bool(is_bad_index))


def _bits(x: torch.Tensor) -> torch.Tensor:
    return x.view(BITS[x.itemsize]) if x.is_floating_point() else x


def _compare_values(name: str, values: torch.Tensor, samples: torch.Tensor) -> Mismatch | None:
    """The samples are stacked, one in each row."""
    is_seen = (_bits(samples) == _bits(values)).any(0)
    if is_seen.all():
        return None
    is_fixed = (_bits(samples) == _bits(samples[0])).all(0)
    ours, theirs = values.double(), samples.double()
    low = theirs.nan_to_num(torch.inf, torch.inf, torch.inf).amin(0)
    high = theirs.nan_to_num(-torch.inf, -torch.inf, -torch.inf).amax(0)
    # Samples seldom reach the ends of what is possible, so the range is extended by its own width.
    width = high - low
    low, high = low - width, high + width
    is_near = (width > 0) & (low <= ours) & (ours <= high) & ours.isfinite()
    is_nan = ours.isnan() & theirs.isnan().any(0)
    wrong = (~(is_seen | ~is_fixed & (is_near | is_nan))).nonzero()
    if not len(wrong):
        return None
    at = int(wrong[0])
    found, expected = values[at].item(), samples[0, at].item()
    description, element = f"{name}[{at}] is {found}, not {expected}", f"[{name!r}][1][{at}]"
    if str(found) == str(expected):
        view = f".view({BITS[values.itemsize]})"
        assertion = f"tpu{element}{view} == cpu{element}{view}"
        return Mismatch("bits", f"{name}[{at}] is a NaN with other bits", assertion)
    if width[at] > 0:
        allowed = f"{low[at].item()} <= tpu{element}.item() <= {high[at].item()}"
        return Mismatch("value", f"{description} (give or take {width[at]:.1g})", allowed)
    assertion = f"str(tpu{element}.item()) == str(cpu{element}.item())"
    return Mismatch("sign of zero" if found == expected else "value", description, assertion)
