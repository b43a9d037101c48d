"""Attention over keys that each stand for several tokens."""

from specloom.kernels import ops
from specloom.kernels.triton.calls import Kernel

KERNELS: dict[type[ops.Op], Kernel] = {}
