"""A differential fuzzer for sequences of ops.

A seed makes a small program and then near copies of it, which run in one process. A cache whose key
leaves something out serves a copy with what it built for an earlier one, and the copy then differs
from `cpu`. No test of one op at a time can see that.
"""
