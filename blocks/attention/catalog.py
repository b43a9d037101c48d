"""This folder's blocks, by the names that specs use."""

from specloom.blocks.attention.grouped_query import Attention
from specloom.blocks.attention.latent import LatentAttention
from specloom.blocks.core.block import Catalog

BLOCKS: Catalog = {
    "attention": Attention,
    "latent_attention": LatentAttention,
}
