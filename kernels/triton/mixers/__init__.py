"""Recurrences other than the gated delta rule and the scan."""

from specloom.kernels import ops
from specloom.kernels.triton.calls import Kernel

KERNELS: dict[type[ops.Op], Kernel] = {}
