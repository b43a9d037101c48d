"""This folder's blocks, by the names that specs use."""

from specloom.blocks.core.block import Catalog
from specloom.blocks.vision.clamped import ClampedAttention, ClampedMlp

BLOCKS: Catalog = {"clamped_attention": ClampedAttention, "clamped_mlp": ClampedMlp}
