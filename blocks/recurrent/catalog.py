"""This folder's blocks, by the names that specs use."""

from specloom.blocks.core.block import Catalog
from specloom.blocks.recurrent.channel_delta_net import ChannelDeltaNet
from specloom.blocks.recurrent.channel_state_space import ChannelStateSpace
from specloom.blocks.recurrent.gated_delta_net import GatedDeltaNet
from specloom.blocks.recurrent.gated_lru import GatedLru
from specloom.blocks.recurrent.linear_attention import DecayingLinearAttention
from specloom.blocks.recurrent.matrix_lstm import MatrixLstm
from specloom.blocks.recurrent.multi_head_state_space import MultiHeadStateSpace
from specloom.blocks.recurrent.short_convolution import ShortConvolution
from specloom.blocks.recurrent.skip_convolution import SkipConvolution
from specloom.blocks.recurrent.state_space import StateSpace
from specloom.blocks.recurrent.token_shift import DecayingAverage, ShiftedMlp

BLOCKS: Catalog = {
    "channel_delta_net": ChannelDeltaNet,
    "channel_state_space": ChannelStateSpace,
    "decaying_average": DecayingAverage,
    "decaying_linear_attention": DecayingLinearAttention,
    "gated_delta_net": GatedDeltaNet,
    "gated_lru": GatedLru,
    "matrix_lstm": MatrixLstm,
    "multi_head_state_space": MultiHeadStateSpace,
    "shifted_mlp": ShiftedMlp,
    "short_convolution": ShortConvolution,
    "skip_convolution": SkipConvolution,
    "state_space": StateSpace,
}
