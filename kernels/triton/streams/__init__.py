"""Mixing several residual streams."""

from specloom.kernels import ops
from specloom.kernels.triton.calls import Kernel

KERNELS: dict[type[ops.Op], Kernel] = {}
