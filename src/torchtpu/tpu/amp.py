"""`torch.tpu.amp`: the spellings that `torch.cuda.amp` has for `torch.amp`."""

import functools

import torch

autocast = functools.partial(torch.amp.autocast, "tpu")
GradScaler = functools.partial(torch.amp.GradScaler, "tpu")
custom_fwd = functools.partial(torch.amp.custom_fwd, device_type="tpu")
custom_bwd = functools.partial(torch.amp.custom_bwd, device_type="tpu")
