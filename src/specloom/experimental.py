"""What a third party's block needs. Unlike the rest of the public surface, this may change between releases.

A script offers a block with `specloom.register`, and a package through the entry-point group `specloom.blocks`.
"""

from specloom.blocks.core.activation import ActivationField
from specloom.blocks.core.block import Block
from specloom.blocks.recurrent.convolution import Convolution
from specloom.blocks.core.options import Count, Draw, Flag, OptionError, Options, Positive, Real, Scale, Width
from specloom.blocks.core.parameters import Axis
from specloom.blocks.core.builder import Builder
from specloom.blocks.attention.grouped_query import Attention, AttentionOptions
from specloom.blocks.core.named_values import Value
from specloom.blocks.ffn.mlp import GatedMlp, MlpOptions
from specloom.blocks.ffn.moe import MixtureOfExperts, MoeOptions
from specloom.blocks.stack.residual import Connection, Residual, ResidualOptions
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer

# The names under which these two were first released.
Site = Builder
Step = Tracer

__all__ = [
    "ActivationField",
    "Attention",
    "AttentionOptions",
    "Axis",
    "Block",
    "Builder",
    "Connection",
    "Convolution",
    "Count",
    "Draw",
    "Flag",
    "GatedMlp",
    "MixtureOfExperts",
    "MlpOptions",
    "MoeOptions",
    "OptionError",
    "Options",
    "Positive",
    "Real",
    "Residual",
    "ResidualOptions",
    "Scale",
    "Site",
    "Step",
    "Tracer",
    "Value",
    "Width",
    "ops",
]
