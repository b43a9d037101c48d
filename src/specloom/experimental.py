"""What a third party's block needs. Unlike the rest of the public surface, this may change between releases.

A block is offered through the entry-point group `specloom.blocks`, under the name that specs use for it.
"""

from specloom.blocks.core.activation import ActivationField
from specloom.blocks.core.block import Block
from specloom.blocks.recurrent.convolution import Convolution
from specloom.blocks.core.options import Count, Draw, Flag, OptionError, Options, Positive, Real, Scale, Width
from specloom.blocks.core.parameters import Axis
from specloom.blocks.core.builder import Builder
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer

# The names under which these two were first released.
Site = Builder
Step = Tracer

__all__ = [
    "Site",
    "Step",
    "ActivationField",
    "Axis",
    "Block",
    "Convolution",
    "Count",
    "Draw",
    "Flag",
    "OptionError",
    "Options",
    "Positive",
    "Real",
    "Scale",
    "Builder",
    "Tracer",
    "Width",
    "ops",
]
