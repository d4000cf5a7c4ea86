"""`torch.tpu.compiler`: options for XLA."""

import contextlib
from collections.abc import Iterator, Mapping

from torchtpu._runtime import command


@contextlib.contextmanager
def custom_compiler_options(options: Mapping[str, object]) -> Iterator[None]:
    """Compile a block's programs with XLA's options by name, on top of those of outer blocks."""
    texts = {name: str(value) for name, value in options.items()}
    outer = command("swap_options", options=texts) or {}
    try:
        command("swap_options", options=outer | texts)
        yield
    finally:
        command("swap_options", options=outer)
