"""The native CPU backend: C++ kernels that run a whole list of operations in one call."""

from specloom.kernels.cpu.backend import CpuBackend
from specloom.kernels.cpu.library import instruction_sets

__all__ = ["CpuBackend", "instruction_sets"]
