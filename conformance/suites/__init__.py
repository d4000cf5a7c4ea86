"""The databases that are run. Each is turned into OpInfo entries, so that one check serves all."""

from dataclasses import dataclass

from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import OpInfo

from conformance.results import PADDED
from conformance.suites import foreach, modules, optimizers, writers

DTYPES = ["float32", "int64", "bool", "bfloat16", "float32" + PADDED]


@dataclass
class Suite:
    entries: list[OpInfo]
    # A run uses these dtypes unless it names others.
    dtypes: list[str]


SUITES = {
    "ops": Suite(op_db, DTYPES),
    "modules": Suite(modules.entries(), ["float32"]),
    "optimizers": Suite(optimizers.entries(), ["float32"]),
    "foreach": Suite(foreach.entries(), ["float32", "int64"]),
    "writers": Suite(writers.entries(), ["float32"]),
}
