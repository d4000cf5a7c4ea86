"""What a run found for one entry in one dtype, and the file that lets a run be resumed."""

import json
from dataclasses import dataclass, field
from pathlib import Path

# After the name of a dtype, this forces padding on.
PADDED = "-padded"


@dataclass
class Result:
    entry: str
    dtype: str
    # "pass", or "absent" if nothing was compared. Or a failure: "rounding" or "wrong" for a
    # different result, and "error" for an exception, a crash or a hang.
    outcome: str = "pass"
    reason: str = ""
    # The cases whose results were compared.
    cases: int = 0
    fallbacks: list[str] = field(default_factory=list)
    # What a TPU would refuse in its programs, or would run badly.
    findings: list[str] = field(default_factory=list)
    seconds: float = 0.0
    # Whether any Go rule ran, and whether one ran on padded arrays.
    has_rules: bool = False
    ran_padded: bool = False
    # The cases on which both devices raise, and the valid ones that only `cpu` cannot run.
    refused: int = 0
    without_reference: int = 0
    # The calls that write and were tried on inference tensors.
    writes: int = 0
    suite: str = "ops"
    # A resumed run must not claim more than its earlier pieces did, so each says how it was run.
    max_samples: int | None = None
    quick: bool = False
    verified: bool = False
    saved_programs: bool = False


def saved_results(path: Path) -> dict[tuple[str, str], Result]:
    """Return the latest result of each entry and dtype."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {(r.entry, r.dtype): r for r in (Result(**json.loads(line)) for line in lines)}
