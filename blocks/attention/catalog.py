"""This folder's blocks, by the names that specs use."""

from specloom.blocks.attention.adapted import AdaptedAttention
from specloom.blocks.attention.channel_scaled import ChannelScaledAttention
from specloom.blocks.attention.convolved import ConvolvedAttention
from specloom.blocks.attention.differential import DifferentialAttention
from specloom.blocks.attention.expert_queries import ExpertAttention
from specloom.blocks.attention.grouped_query import Attention
from specloom.blocks.attention.input_gate import LowRankGate
from specloom.blocks.attention.key_importance import ImportanceAttention
from specloom.blocks.attention.latent import LatentAttention
from specloom.blocks.attention.relative import RelativeAttention
from specloom.blocks.core.block import Catalog

BLOCKS: Catalog = {
    "adapted_attention": AdaptedAttention,
    "attention": Attention,
    "channel_scaled_attention": ChannelScaledAttention,
    "convolved_attention": ConvolvedAttention,
    "differential_attention": DifferentialAttention,
    "expert_attention": ExpertAttention,
    "importance_attention": ImportanceAttention,
    "latent_attention": LatentAttention,
    "low_rank_gate": LowRankGate,
    "relative_attention": RelativeAttention,
}
