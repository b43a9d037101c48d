"""This folder's blocks, by the names that specs use."""

from specloom.blocks.attention.expert_queries import ExpertAttention
from specloom.blocks.attention.grouped_query import Attention
from specloom.blocks.attention.key_importance import ImportanceAttention
from specloom.blocks.attention.latent import LatentAttention
from specloom.blocks.core.block import Catalog

BLOCKS: Catalog = {
    "attention": Attention,
    "expert_attention": ExpertAttention,
    "importance_attention": ImportanceAttention,
    "latent_attention": LatentAttention,
}
