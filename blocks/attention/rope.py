"""Rotary position embedding."""

from functools import lru_cache
from typing import Annotated, Literal

import torch
from torch import Tensor

from specloom.blocks.attention.rope_scaling import RopeSettings, regimes
from specloom.blocks.core.builder import Builder
from specloom.blocks.core.inputs import ROTARY_SHIFTS
from specloom.blocks.core.options import Count, Draw, Flag, OptionError, Options, Positive, Real, part
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer

_NEVER = 2**31 - 1
_MAX_WIDTH = 2**16

_regimes = lru_cache(16)(regimes)  # most layers of a model ask for the same

Layout = Annotated[Literal["half", "interleaved"], Draw("half", "interleaved")]


class GridOptions(Options):
    """In a vision tower, half of the pairs turn with a patch's row, and the other half with its column."""

    frequencies: Literal["repeated", "alternating"] = "repeated"
    """Both halves have the frequencies of a head half as wide, or they take those of the whole head in turn."""
    columns_first: bool = False
    """The first half turns with the column."""

    def arranged(self, frequencies: Tensor) -> Tensor:
        even = frequencies[..., 0::2]
        return torch.cat([even, even if self.frequencies == "repeated" else frequencies[..., 1::2]], dim=-1)


class RopeOptions(Options):
    """Rotates pairs of channels of the queries and keys by angles that grow with position."""

    settings: RopeSettings
    """The base and the scaling."""
    layout: Layout = "half"
    """Whether a pair is one channel from each half, or two neighbours."""
    partial: Flag = False
    """Rotate only the first `partial_rotary_factor` of each head."""
    width: Annotated[Count | None, Draw(4, 2, 8, None)] = None
    """How many channels rotate, where a config gives a count and not a share."""
    base: Annotated[Positive | None, Draw(10000.0, 100.0, 500000.0)] = None
    """Takes the place of the settings' `rope_theta`."""
    ntk_alpha: Annotated[Positive | None, Draw(None, 4.0, 1000.0)] = None
    """Raises the base until the slowest pair turns this many times slower."""
    scales: Annotated[tuple[Real, Real] | None, Draw(None, [1.1, 1.3])] = None
    """Multiply the cosines and sines, within the original context and past it, whatever the settings say."""
    reversed: Flag = False
    """Rotate the other way."""
    grid: Annotated[GridOptions | None, part()] = None
    """Two-dimensional positions."""


class Rope:
    def __init__(self, options: RopeOptions, head_dim: int, builder: Builder) -> None:
        settings = options.settings
        self.layout = options.layout
        share = 1.0 if settings.rope_type == "proportional" else settings.partial_rotary_factor or 1.0
        if share != 1 and not options.partial and settings.rope_type != "default":
            raise OptionError("partial_rotary_factor is not implemented for this model", "rope.settings")
        width = options.width or (int(head_dim * share) if options.partial else head_dim)
        self.width = width + width % 2  # an odd count still makes a last pair
        if not 0 < self.width <= min(head_dim, _MAX_WIDTH) or (width % 2 and settings.rope_type != "default"):
            message = f"{width} channels of a head of {head_dim} cannot be rotated in pairs"
            raise OptionError(message, "head_dim", "rope.width", "rope.settings")

        base = options.base or settings.rope_theta
        if options.ntk_alpha and width > 2:  # a lone pair does not depend on the base
            base *= options.ntk_alpha ** (width / (width - 2))
        if base == 1 and settings.rope_type == "yarn":
            raise OptionError("yarn scaling needs a base other than 1", "rope.base")
        settings = settings.model_copy(update={"rope_theta": base})
        sign = -1 if options.reversed else 1
        short, long, threshold = _regimes(settings, width, builder.context)
        self.scales = options.scales or (short.scale, long.scale)
        self.threshold = threshold or _NEVER
        self.grid = options.grid
        if self.grid and self.width % 4:
            raise OptionError(f"{width} channels do not make as many pairs for rows as for columns", "rope.grid")

        def frequencies() -> Tensor:
            both = sign * torch.stack([short.values, long.values])
            return options.grid.arranged(both) if options.grid else both

        self.key = ("rope", settings, width, sign, self.scales, self.grid)
        self.frequencies = builder.constant(self.key, frequencies)
        builder.values.put("rope", self)
        if threshold:
            builder.cache_layout.thresholds.add(threshold)

    def rotate(self, tracer: Tracer, x: Tensor, layout: Layout | None = None, block: int = 1) -> None:
        """In place, on the first channels of [tokens, heads, head_dim]. A row takes its `block`'s first position."""
        shifts = None
        if tracer.has(ROTARY_SHIFTS):
            shifts = tracer.given(ROTARY_SHIFTS, self.width // 2, dtype=torch.int32)
        frequencies = self.frequencies.data
        angles = tracer.keep(
            (self.key, block),
            (len(x), 2, self.width // 2),
            lambda out: ops.Angles(tracer.batch, frequencies, self.scales, self.threshold, out, block, shifts),
            torch.float32,
        )
        tracer.run(ops.Rotate(x[..., : self.width], angles, (layout or self.layout) == "interleaved"))
        tracer.mark("rope", x[..., : self.width])
