"""This folder's blocks, by the names that specs use."""

from specloom.blocks.core.block import Catalog

BLOCKS: Catalog = {}
