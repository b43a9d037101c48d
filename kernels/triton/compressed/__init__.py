"""Attention over keys that each stand for several tokens."""

from specloom.kernels import ops
from specloom.kernels.triton.calls import Kernel
from specloom.kernels.triton.compressed import attend, compress

KERNELS: dict[type[ops.Op], Kernel] = {
    ops.AttendCompressed: Kernel(attend.plan, attend.declines, sample=attend.sample),
    ops.Compress: Kernel(compress.compress),
    ops.WriteBlocks: Kernel(compress.write_blocks, compress.declines_write),
}
