"""The options that a spec has outside its layers."""

from specloom.blocks.core.norm import NormOptions, NormOverride, OptionalNorm
from specloom.blocks.core.options import Options
from specloom.blocks.stack.ends import EmbeddingOptions, HeadOptions


class Ends(Options):
    """What a spec says outside its layers."""

    norm: NormOptions
    embedding: EmbeddingOptions = EmbeddingOptions()
    final_norm: OptionalNorm = NormOverride()
    head: HeadOptions = HeadOptions()
