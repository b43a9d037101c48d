"""What a third party's block needs. Unlike the rest of the public surface, this may change between releases.

A block is offered through the entry-point group `specloom.blocks`, under the name that specs use for it.
"""

from specloom.blocks.activation import ActivationField
from specloom.blocks.base import Block
from specloom.blocks.convolution import Convolution
from specloom.blocks.options import Count, Draw, Flag, OptionError, Options, Positive, Real, Scale, Width
from specloom.blocks.parameters import Axis
from specloom.blocks.site import Site
from specloom.kernels import ops
from specloom.kernels.step import Step

__all__ = [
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
    "Site",
    "Step",
    "Width",
    "ops",
]
