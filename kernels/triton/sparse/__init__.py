"""Choosing the keys that a query sees, and attention over those."""

from specloom.kernels import ops
from specloom.kernels.triton.calls import Kernel

KERNELS: dict[type[ops.Op], Kernel] = {}
