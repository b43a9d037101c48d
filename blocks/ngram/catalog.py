"""This folder's blocks, by the names that specs use."""

from specloom.blocks.core.block import Catalog
from specloom.blocks.ngram.embedding import NgramEmbedding

BLOCKS: Catalog = {"ngram_embedding": NgramEmbedding}
