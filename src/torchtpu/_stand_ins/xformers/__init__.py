"""Stands in for the attention of xformers, with that of `tpu`."""

from . import ops

# This is the release whose signatures the functions have.
__version__ = "0.0.32"

__all__ = ["ops"]
