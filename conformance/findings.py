"""Holds programs against what is known of TPUs, with no libtpu."""

import functools
import importlib.util
import os


@functools.cache
def _parser():
    """Return what parses and verifies a module with JAX's StableHLO, which is newer than ours."""
    if importlib.util.find_spec("jax") is None:
        return None
    os.environ["JAX_PLATFORMS"] = "cpu"
    from jax.extend.mlir import ir
    from jax.interpreters.mlir import make_ir_context

    def parse(text):
        try:
            ir.Module.parse(text, make_ir_context())
        except ir.MLIRError as error:
            return [f"JAX's StableHLO refuses it: {' '.join(str(error).split())[:300]}"]
        return []

    return parse


def findings_in(programs):
    found = {finding for program in programs for finding in program.check_for("v6e")}
    if parse := _parser():
        found |= {finding for program in programs for finding in parse(program.stablehlo)}
    return sorted(found)
