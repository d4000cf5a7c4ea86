"""Turns results into the support table."""

import textwrap

import torch

from conformance.check import PADDED, SAMPLES_IN_EVERY_FORM
from conformance.tpus import TOPOLOGIES

# The least share of entries that must pass, and that must pass with no fallback.
TARGETS = {"float32": (0.99, 0.92)}
OTHER_TARGET = (0.98, 0)
# The least share of the entries with Go rules that forced padding must reach.
PADDED_TARGET = 0.9


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |" for line in lines
    )


def scores(results):
    """Yield each dtype with its entries, those that pass, and those that pass with no fallback."""
    for dtype in dict.fromkeys(result.dtype for result in results):
        counted = [r for r in results if r.dtype == dtype and r.outcome != "absent"]
        passed = [r for r in counted if r.outcome == "pass"]
        if counted:
            yield dtype, counted, passed, [r for r in passed if not r.fallbacks]


def padded_share(results):
    """Return how many entries ran padded when forced to, and how many have Go rules."""
    forced = [r for r in results if r.dtype.endswith(PADDED) and r.has_rules]
    return sum(r.ran_padded for r in forced), len(forced)


def spoiled_by_padding(results):
    passed = {(r.entry, r.dtype + PADDED) for r in results if r.outcome == "pass"}
    return [r for r in results if (r.entry, r.dtype) in passed and r.outcome != "pass"]


def meets_targets(results):
    padded, forced = padded_share(results)
    return (
        all(result.outcome != "wrong" for result in results)
        and all(
            len(part) >= share * len(counted)
            for dtype, counted, *parts in scores(results)
            for part, share in zip(parts, TARGETS.get(dtype, OTHER_TARGET), strict=True)
        )
        and padded >= PADDED_TARGET * forced
        and not spoiled_by_padding(results)
    )


def summary(results):
    header = [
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
            *(dtype, len(counted), sum(r.cases for r in counted)),
            *(f"{len(part)} ({len(part) / len(counted):.1%})" for part in parts),
            *(sum(r.outcome == kind for r in counted) for kind in ("rounding", "wrong", "error")),
        ]
        for dtype, counted, *parts in scores(results)
    ]
    padded, forced = padded_share(results)
    if not forced:
        return table(header, rows)
    padding = (
        f"In the rows marked `{PADDED}`, every size from 3 up is padded with NaN and extreme "
        f"integers. Of the {forced} entries there that Go rules serve, {padded} "
        f"({padded / forced:.1%}) ran padded. Entries that pass only without padding: "
        f"{len(spoiled_by_padding(results))}."
    )
    return f"{table(header, rows)}\n\n{textwrap.fill(padding, 100)}"


def on_tpus(compiled):
    if compiled is None:
        return ["This run had no `--tpus`, so its programs were not compiled with libtpu."]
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


def support_page(results, compiled, quick):
    failures = [
        [f"`{r.entry}`", r.dtype, r.outcome, f"`{r.reason.replace('`', '')}`"]
        for r in results
        if r.reason
    ]
    fallbacks = {}
    for result in results:
        for op in result.fallbacks:
            entries, dtypes = fallbacks.setdefault(op, (set(), set()))
            entries.add(f"`{result.entry}`")
            dtypes.add(result.dtype)
    fallback_rows = [
        [f"`{op}`", ", ".join(sorted(dtypes)), ", ".join(sorted(entries))]
        for op, (entries, dtypes) in sorted(fallbacks.items())
    ]
    method = (
        f"`make conformance` writes this page. It runs the OpInfo database of torch "
        f"{torch.__version__} on XLA's CPU backend{', with `--quick`,' * quick} and on `cpu`. An "
        "entry counts if the CPU runs it in that dtype, and passes if every sample agrees in "
        f"values, dtypes, sizes and strides. Up to {SAMPLES_IN_EVERY_FORM} samples of each also "
        "run in place, with `out=`, and strided at an offset. Float32 adds gradients and the error "
        "inputs. The tolerance is 1e-4 in float32, and otherwise that of "
        "`torch.testing.assert_close`. Entries with no single right answer are compared by the "
        "properties in `conformance/properties`. An entry outside the tolerance fails. It is "
        "marked as rounding if `tpu` is at most twice as far as `cpu` from the float64 result, in "
        "every such case, and otherwise as wrong."
    )
    sections = [
        *("# Op support", textwrap.fill(method, 100), summary(results)),
        *(
            "## Entries that fail",
            table(["Entry", "dtype", "Kind", "First difference"], failures)
            if failures
            else "None.",
        ),
        *("## Ops that fall back to the CPU", table(["Op", "dtypes", "Entries"], fallback_rows)),
        *("## Compiling for TPUs", *on_tpus(compiled)),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"
