"""Writes a failure as a script that needs nothing but torch, and exits with 0 once it is fixed."""

import os

from conformance.fuzz.program import PRELUDE
from conformance.fuzz.trial import Failure

_ERROR_OF = """\
def error_of(program, device):
    try:
        program(device)
        torch.tpu.synchronize()
    except Exception as error:
        print(f"{program.__name__} on {device}: {error!r}")
        return type(error)
"""


def script_of(seed: int, failure: Failure) -> str:
    mismatch = failure.mismatch
    names = [f"earlier_{index}" for index in range(len(failure.programs) - 1)] + ["failing"]
    lines = [f'error_of({name}, "tpu")' for name in names[:-1]]
    if mismatch.assertion:
        lines.append('tpu, cpu = failing("tpu"), failing("cpu")')
        lines.append('print(f"tpu: {tpu}\\ncpu: {cpu}")')
        lines.append(f"assert {mismatch.assertion}")
    else:
        lines.append('assert error_of(failing, "tpu") is error_of(failing, "cpu")')
    header = f"# Seed {seed}: {mismatch.description}\nimport os\n\n"
    for variable in ("TORCH_TPU_CACHE_DIR", "TORCH_TPU_VERIFY"):
        if variable in os.environ:
            header += f"os.environ.setdefault({variable!r}, {os.environ[variable]!r})\n"
    functions = [program.text(name) for program, name in zip(failure.programs, names, strict=False)]
    return "\n\n".join([f"{header}\n{PRELUDE}", _ERROR_OF, *functions, "\n".join(lines)]) + "\n"
