"""Kernels for NVIDIA GPUs. Importing this imports triton, so it waits until the backend is chosen."""

from specloom.kernels.triton.backend import TritonBackend
from specloom.kernels.triton.calls import interpreting

__all__ = ["TritonBackend", "interpreting"]
