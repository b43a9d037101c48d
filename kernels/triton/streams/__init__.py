"""Mixing several residual streams."""

from specloom.kernels import ops
from specloom.kernels.triton.calls import Kernel
from specloom.kernels.triton.streams import mixing, weighing

KERNELS: dict[type[ops.Op], Kernel] = {
    ops.MixStreams: Kernel(mixing.mix_streams, per_token=("streams", "matrix", "branch", "gains")),
    ops.ProjectStreams: Kernel(weighing.project_streams),
    ops.SumStreams: Kernel(mixing.sum_streams, per_token=("streams",)),
    ops.WeighStreams: Kernel(weighing.weigh_streams),
}
