"""Mixed precision, which on a TPU is in bfloat16."""

from typing import Any

import torch

# These optimizers wait for no verdict of a scaler on `tpu`, which is what `syncfree` is for.
syncfree = torch.optim


def autocast(
    device: Any, enabled: bool = True, dtype: torch.dtype | None = None, cache_enabled: bool = True
) -> torch.autocast:
    return torch.autocast("tpu", dtype or torch.bfloat16, enabled, cache_enabled)
