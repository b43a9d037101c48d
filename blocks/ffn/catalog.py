"""This folder's blocks, by the names that specs use."""

from specloom.blocks.core.block import Catalog
from specloom.blocks.ffn.mlp import GatedMlp, Mlp
from specloom.blocks.ffn.moe import MixtureOfExperts
from specloom.blocks.ffn.scored_shared import ScoredSharedExperts
from specloom.blocks.ffn.variants import AdaptedGatedMlp, ChannelScaledGatedMlp
from specloom.blocks.ffn.xielu import XieluMlp

BLOCKS: Catalog = {
    "adapted_gated_mlp": AdaptedGatedMlp,
    "channel_scaled_gated_mlp": ChannelScaledGatedMlp,
    "gated_mlp": GatedMlp,
    "mlp": Mlp,
    "moe": MixtureOfExperts,
    "scored_shared_moe": ScoredSharedExperts,
    "xielu_mlp": XieluMlp,
}
