"""PyTorch's databases of `_foreach_` ops. An op's in-place form is an entry of its own."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.testing._internal import common_methods_invocations as databases
from torch.testing._internal.opinfo.core import ForeachFuncInfo, OpInfo, SampleInput

from conformance.suites.entry import entry

# The databases' own lists have 20 tensors and more, to fill CUDA's chunks. We lower one op for each
# tensor, so longer lists would only take longer to compile.
TENSORS = 4


def samples(
    info: ForeachFuncInfo, dtype: torch.dtype, requires_grad: bool
) -> Iterator[SampleInput]:
    yield from info.sample_inputs(
        "cpu", dtype, requires_grad, num_input_tensors=[TENSORS], allow_higher_dtype_scalars=True
    )


def functional(info: ForeachFuncInfo, *args: Any, **kwargs: Any) -> object:
    """Only the dispatcher's ops take `out=`."""
    return (getattr(torch.ops.aten, info.name) if "out" in kwargs else info.op)(*args, **kwargs)


def entries() -> list[OpInfo]:
    found = []
    for group in ("unary", "binary", "pointwise", "reduce", "other"):
        for info in getattr(databases, f"foreach_{group}_op_db"):
            common = partial(samples, info), info.supported_dtypes("cpu")
            # In these databases, `supports_out` says that the op has a functional form.
            if info.supports_out:
                function, has_gradients = partial(functional, info), info.supports_autograd
                has_out = any(
                    "out" in name for name in getattr(torch.ops.aten, info.name).overloads()
                )
                found.append(
                    entry(
                        info.name, function, *common, has_gradients=has_gradients, has_out=has_out
                    )
                )
            if info.inplace_variant:
                found.append(entry(f"{info.name}_", info.inplace_variant, *common))
    return found
