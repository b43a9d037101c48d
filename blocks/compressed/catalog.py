"""This folder's blocks, by the names that specs use."""

from specloom.blocks.compressed.attention import CompressedAttention
from specloom.blocks.core.block import Catalog

BLOCKS: Catalog = {
    "compressed_attention": CompressedAttention,
}
