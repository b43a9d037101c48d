"""The options that a spec has outside its layers."""

from specloom.blocks.norm import NormOptions, NormOverride, OptionalNorm
from specloom.blocks.options import Options
from specloom.blocks.tables import EmbeddingOptions, HeadOptions


class Ends(Options):
    """What a spec says outside its layers."""

    norm: NormOptions
    embedding: EmbeddingOptions = EmbeddingOptions()
    final_norm: OptionalNorm = NormOverride()
    head: HeadOptions = HeadOptions()
