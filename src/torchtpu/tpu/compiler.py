"""`torch.tpu.compiler`: options for XLA."""

import contextlib
from collections.abc import Iterator, Mapping

from torchtpu._blocks import choosing


@contextlib.contextmanager
def custom_compiler_options(options: Mapping[str, object]) -> Iterator[None]:
    """Compile a block's programs with XLA's options by name, on top of those of outer blocks."""
    with choosing({"options": {name: str(value) for name, value in options.items()}}):
        yield
