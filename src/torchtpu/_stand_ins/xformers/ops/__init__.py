"""The names of `xformers.ops` that concern attention."""

from torch import unbind

from . import fmha
from .fmha import AttentionBias, LowerTriangularMask, memory_efficient_attention

__all__ = ["AttentionBias", "LowerTriangularMask", "fmha", "memory_efficient_attention", "unbind"]
