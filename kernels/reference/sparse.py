"""Choosing the keys that a query sees, and attention over those."""

from specloom.kernels import ops

FUNCTIONS: ops.Table[None] = {}
