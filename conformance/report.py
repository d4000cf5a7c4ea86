"""Turns results into the support table."""

import textwrap
from collections.abc import Iterator, Sequence

import torch

from conformance import growing, unserved
from conformance.check import SAMPLES_IN_EVERY_FORM
from conformance.results import PADDED, Result
from conformance.suites import foreach, modules, optimizers
from conformance.tpus import TOPOLOGIES, Compiled

# The least share of entries that must pass, and that must pass with no fallback.
TARGETS = {("ops", "float32"): (0.99, 0.92)}
OTHER_TARGET = (0.98, 0)
# The least share of the entries with Go rules that forced padding must reach.
PADDED_TARGET = 0.9


def table(header: list[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |" for line in lines
    )


def scores(
    results: list[Result],
) -> Iterator[tuple[tuple[str, str], list[Result], list[Result], list[Result]]]:
    """Yield each suite and dtype, its entries, those that pass, and those with no fallback too."""
    for row in dict.fromkeys((result.suite, result.dtype) for result in results):
        counted = [r for r in results if (r.suite, r.dtype) == row and r.outcome != "absent"]
        passed = [r for r in counted if r.outcome == "pass"]
        if counted:
            yield row, counted, passed, [r for r in passed if not r.fallbacks]


def padded_share(results: list[Result]) -> tuple[int, int]:
    """Return how many entries ran padded when forced to, and how many have Go rules."""
    forced = [r for r in results if r.dtype.endswith(PADDED) and r.has_rules]
    return sum(r.ran_padded for r in forced), len(forced)


def spoiled_by_padding(results: list[Result]) -> list[Result]:
    passed = {(r.entry, r.dtype + PADDED) for r in results if r.outcome == "pass"}
    return [r for r in results if (r.entry, r.dtype) in passed and r.outcome != "pass"]


def meets_targets(results: list[Result]) -> bool:
    padded, forced = padded_share(results)
    return (
        any(result.outcome != "absent" for result in results)
        and all(result.outcome != "wrong" for result in results)
        and all(
            len(part) >= share * len(counted)
            for row, counted, *parts in scores(results)
            for part, share in zip(parts, TARGETS.get(row, OTHER_TARGET), strict=True)
        )
        and padded >= PADDED_TARGET * forced
        and not spoiled_by_padding(results)
    )


def summary(results: list[Result]) -> str:
    header = [
        "Suite",
        "dtype",
        "Entries",
        "Cases",
        "Pass",
        "Pass with no fallback",
        "Rounding",
        "Wrong",
        "Raise",
    ]
    rows = [
        [
            *(*row, len(counted), sum(r.cases for r in counted)),
            *(f"{len(part)} ({len(part) / len(counted):.1%})" for part in parts),
            *(sum(r.outcome == kind for r in counted) for kind in ("rounding", "wrong", "error")),
        ]
        for row, counted, *parts in scores(results)
    ]
    others = (
        f"Besides these cases, both devices raise the same error on "
        f"{sum(r.refused for r in results)}, and {sum(r.without_reference for r in results)} run "
        f"on `tpu` unchecked, since `cpu` cannot run them. "
        f"{sum(r.writes for r in results)} calls that write were tried on inference tensors. "
        "Entries with nothing to compare, which are in no row: "
        f"{sum(r.outcome == 'absent' for r in results)}."
    )
    text = f"{table(header, rows)}\n\n{textwrap.fill(others, 100)}"
    padded, forced = padded_share(results)
    if not forced:
        return text
    padding = (
        f"In the rows marked `{PADDED}`, every size from 3 up is padded with NaN and extreme "
        f"integers. Of the {forced} entries there that Go rules serve, {padded} "
        f"({padded / forced:.1%}) ran padded. Entries that pass only without padding: "
        f"{len(spoiled_by_padding(results))}."
    )
    return f"{text}\n\n{textwrap.fill(padding, 100)}"


def on_tpus(compiled: Compiled | None) -> list[str]:
    if compiled is None:
        return [
            "No program of this run was compiled for a TPU, or run on one. `make conformance` "
            "compiles them\nonly if libtpu is already installed, as `make libtpu` does."
        ]
    counts = (
        f"{compiled.programs} programs were compiled with libtpu for each of "
        f"{', '.join(f'`{topology}`' for topology in TOPOLOGIES)}, with "
        f"{len(compiled.failures)} failures. They hold {compiled.rules - len(compiled.missed)} of "
        f"the {compiled.rules} ops that have a Go rule, in each dtype above that it ran in. None "
        "was run on a TPU."
    )
    problems = [*compiled.failures, *(f"{rule}: no case ran this rule" for rule in compiled.missed)]
    listed = "\n".join(f"- `{problem.replace('`', '')}`" for problem in problems)
    return [textwrap.fill(counts, 100), listed]


def absent_entries(results: list[Result]) -> str:
    dtypes: dict[str, list[str]] = {}
    reasons: dict[str, str] = {}
    for result in results:
        if result.outcome == "absent":
            dtypes.setdefault(result.entry, []).append(result.dtype)
            reasons.setdefault(result.entry, result.reason.replace("`", ""))
    rows = [[f"`{name}`", ", ".join(dtypes[name]), f"`{reasons[name]}`"] for name in dtypes]
    return table(["Entry", "dtypes", "Why"], rows) if rows else "None."


def method(quick: bool) -> list[str]:
    suites = (
        f"`make conformance` writes this page. It runs the test databases of torch "
        f"{torch.__version__} on XLA's CPU backend{', with `--quick`,' * quick} and on `cpu`. The "
        f"suite `ops` is OpInfo. `modules` is `module_db`, with up to {modules.SAMPLES} samples of "
        "each module for training, and as many for evaluation where that differs. `optimizers` is "
        f"`optim_db`, with {optimizers.STEPS} steps of each configuration as a loop, with "
        "`foreach` and fused. `foreach` is the databases of those ops, on lists of "
        f"{foreach.TENSORS} tensors. `writers` is our own list of ops that write to an argument. "
        "The CPU's fused optimizers and CTC loss misread strided tensors, so there the CPU gets "
        "dense copies."
    )
    passing = (
        "An entry counts if the CPU runs it in that dtype, and passes if every sample agrees in "
        f"values, dtypes, sizes and strides. Up to {SAMPLES_IN_EVERY_FORM} samples of each also "
        "run in place, with `out=`, and strided at an offset. Float32 adds gradients, an `out=` "
        "with gaps around which nothing may be written, the same in another shape, deterministic "
        "mode, the error inputs, and calls with an odd number or an unfit `out=`. Both devices "
        "must give the same warnings. "
        "Where `cpu` raises, `tpu` must raise the same type of error, unless `cpu` "
        "lacks a kernel or has a fault that `conformance/refusals.py` names. A call must advance "
        "the version counters of the same tensors on both devices, and a write to an inference "
        "tensor must raise on both or on neither."
    )
    tolerance = (
        "The tolerance is 1e-4 in float32, and otherwise that of "
        "`torch.testing.assert_close`. Entries with no single right answer are compared by the "
        "properties in `conformance/properties`. An entry outside the tolerance fails. It is "
        "marked as rounding if `tpu` is at most twice as far as `cpu` from the float64 result, in "
        "every such case, and otherwise as wrong."
    )
    return [textwrap.fill(paragraph, 100) for paragraph in (suites, passing, tolerance)]


def support_page(results: list[Result], compiled: Compiled | None) -> str:
    failures = [
        [f"`{r.entry}`", r.dtype, r.outcome, f"`{r.reason.replace('`', '')}`"]
        for r in results
        if r.outcome not in ("pass", "absent")
    ]
    fallbacks: dict[str, tuple[set[str], set[str]]] = {}
    for result in results:
        for op in result.fallbacks:
            entries, dtypes = fallbacks.setdefault(op, (set(), set()))
            entries.add(f"`{result.entry}`")
            dtypes.add(result.dtype)
    fallback_rows = [
        [f"`{op}`", ", ".join(sorted(dtypes)), ", ".join(sorted(entries))]
        for op, (entries, dtypes) in sorted(fallbacks.items())
    ]
    sections = [
        *("# Op support", *method(any(r.quick for r in results)), summary(results)),
        *(
            "## Entries that fail",
            table(["Entry", "dtype", "Kind", "First difference"], failures)
            if failures
            else "None.",
        ),
        *("## Entries with nothing to compare", absent_entries(results)),
        *("## Fallbacks in these tests", table(["Op", "dtypes", "Entries"], fallback_rows)),
        *unserved.section(),
        *growing.section(),
        *("## Compiling for TPUs", *on_tpus(compiled)),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"
