"""Attention over keys that each stand for several tokens."""

from specloom.kernels import ops

FUNCTIONS: ops.Table[None] = {}
