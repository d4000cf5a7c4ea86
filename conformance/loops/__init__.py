"""A fuzzer of whole training loops that fail and go on.

A seed draws a model with buffers, an optimizer and some habits, and runs that loop on `tpu` and on
`cpu` call by call. Now and then it injects a failure. `tpu` raises some calls later, so `cpu` skips
from the failing call to that one. Every tensor must then be the same on both.

Some loops first run until they are steady. Their later steps may also differ in mid-step.
"""
