"""Makes an OpInfo entry of a function and its samples."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.testing._internal.common_dtype import _dispatch_dtypes
from torch.testing._internal.opinfo.core import OpInfo, SampleInput

# It takes a dtype, and whether the samples require gradients.
Sampler = Callable[[torch.dtype, bool], Iterable[SampleInput]]
# Left to itself, OpInfo looks for methods of Tensor with the entry's name.
NO_VARIANTS: dict[str, Any] = {"method_variant": None, "inplace_variant": None}
FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def entry(
    name: str,
    function: Callable[..., object],
    sampler: Sampler,
    dtypes: Iterable[torch.dtype] = FLOATS,
    *,
    has_gradients: bool = False,
    has_out: bool = False,
) -> OpInfo:
    def samples(
        op: OpInfo, device: str, dtype: torch.dtype, requires_grad: bool
    ) -> Iterable[SampleInput]:
        return sampler(dtype, requires_grad)

    return OpInfo(
        name,
        op=function,
        **NO_VARIANTS,
        dtypes=_dispatch_dtypes(dtypes),
        sample_inputs_func=samples,
        supports_autograd=has_gradients,
        supports_out=has_out,
    )
