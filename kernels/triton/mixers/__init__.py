"""Recurrences other than the gated delta rule and the scan."""

from specloom.kernels import ops
from specloom.kernels.triton.calls import Kernel
from specloom.kernels.triton.mixers import channel_decay

KERNELS: dict[type[ops.Op], Kernel] = {
    ops.ChannelDeltaRule: Kernel(channel_decay.delta_rule, channel_decay.declines),
    ops.ChannelScan: Kernel(channel_decay.scan, channel_decay.declines),
}
