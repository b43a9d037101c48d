"""Rotary position embedding."""

from functools import lru_cache
from typing import Annotated, Literal

import torch
from torch import Tensor

from specloom.blocks.options import Count, Draw, Flag, OptionError, Options
from specloom.blocks.rope_scaling import RopeSettings, regimes
from specloom.blocks.site import Site
from specloom.kernels import ops
from specloom.kernels.step import Step

_NEVER = 2**31 - 1
_MAX_WIDTH = 2**16

_regimes = lru_cache(16)(regimes)  # most layers of a model ask for the same


class RopeOptions(Options):
    """Rotates pairs of channels of the queries and keys by angles that grow with position."""

    settings: RopeSettings
    """The base and the scaling."""
    layout: Annotated[Literal["half", "interleaved"], Draw("half", "interleaved")] = "half"
    """Whether a pair is one channel from each half, or two neighbours."""
    partial: Flag = False
    """Rotate only the first `partial_rotary_factor` of each head."""
    width: Annotated[Count | None, Draw(4, 2, 8, None)] = None
    """How many channels rotate, where a config gives a count and not a share."""


class Rope:
    def __init__(self, options: RopeOptions, head_dim: int, site: Site) -> None:
        settings, self.interleaved = options.settings, options.layout == "interleaved"
        share = settings.partial_rotary_factor or 1.0
        if share != 1 and not options.partial and settings.rope_type != "default":
            raise OptionError("partial_rotary_factor is not implemented for this model", "rope.settings")
        width = options.width or (int(head_dim * share) if options.partial else head_dim)
        self.width = width + width % 2  # an odd count still makes a last pair
        if not 0 < self.width <= min(head_dim, _MAX_WIDTH) or (width % 2 and settings.rope_type != "default"):
            message = f"{width} channels of a head of {head_dim} cannot be rotated in pairs"
            raise OptionError(message, "head_dim", "rope.width", "rope.settings")

        short, long, threshold = _regimes(settings, width, site.context)
        self.key = ("rope", settings, width)
        self.frequencies = site.constant(self.key, lambda: torch.stack([short.values, long.values]))
        self.scales, self.threshold = (short.scale, long.scale), threshold or _NEVER
        if threshold:
            site.inventory.thresholds.add(threshold)

    def rotate(self, step: Step, x: Tensor) -> None:
        """In place, on the first channels of [tokens, heads, head_dim]."""
        angles = step.keep(
            self.key,
            (len(x), 2, self.width // 2),
            lambda out: ops.Angles(step.batch, self.frequencies.data, self.scales, self.threshold, out),
            torch.float32,
        )
        step.run(ops.Rotate(x[..., : self.width], angles, self.interleaved))
