"""Mixing several residual streams."""

from specloom.kernels import ops

FUNCTIONS: ops.Table[None] = {}
