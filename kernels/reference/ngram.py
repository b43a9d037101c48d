"""Hashed n-gram embeddings."""

from specloom.kernels import ops

FUNCTIONS: ops.Table[None] = {}
