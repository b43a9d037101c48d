"""Rotary frequencies, under each way of stretching them over a longer context."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple, Self

import torch
from pydantic import ConfigDict, model_validator
from torch import Tensor

from specloom.blocks.core.options import Count, OptionError, Options, Positive, Real

RopeType = Literal["default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional"]

_NEEDED: dict[str, tuple[str, ...]] = {
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "longrope": ("short_factor", "long_factor"),
}


class RopeSettings(Options):
    """Rotary settings under the names that `config.json` has; usually just `$rope_parameters`."""

    # Multi-axis sections are among the keys let through: on text every axis has the same position.
    model_config = ConfigDict(extra="ignore")

    rope_type: RopeType = "default"
    """How frequencies are stretched. `dynamic` changes nothing within the context, which it cannot extend."""
    rope_theta: Positive = 10000.0
    """The base of the frequencies."""
    partial_rotary_factor: Positive | None = None
    """The share of each head that rotates. Under `proportional`, pairs span the head and the slowest stand still."""
    factor: Positive | None = None
    """How far the context is stretched."""
    original_max_position_embeddings: Count | None = None
    """The context before stretching. Left out, the model's."""
    attention_factor: Real | None = None
    """Multiplies the cosines and sines (yarn, longrope). Left out, it follows from `factor`."""
    low_freq_factor: Positive | None = None
    """Pairs with fewer turns than this in the original context are stretched in full (llama3)."""
    high_freq_factor: Positive | None = None
    """Pairs with more turns than this are left alone (llama3)."""
    beta_slow: Real | None = None
    """As `low_freq_factor`, for yarn. Left out, 1."""
    beta_fast: Real | None = None
    """As `high_freq_factor`, for yarn. Left out, 32."""
    truncate: bool | None = True
    """Widen yarn's blend to whole pairs."""
    mscale: Real | None = None
    """Weight of log(factor) in the numerator of yarn's attention factor."""
    mscale_all_dim: Real | None = None
    """The same for its denominator."""
    short_factor: tuple[Positive, ...] | None = None
    """A divisor for each pair, within the original context (longrope)."""
    long_factor: tuple[Positive, ...] | None = None
    """The same, for a sequence that is longer."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        for name in _NEEDED.get(self.rope_type, ()):
            if getattr(self, name) is None:
                raise ValueError(f"{self.rope_type} scaling needs {name}")
        if self.rope_type == "yarn" and (self.rope_theta == 1 or min(self.beta_slow or 1, self.beta_fast or 1) < 0):
            raise ValueError("yarn scaling needs positive betas, and a base other than 1")
        return self


class Frequencies(NamedTuple):
    """Radians a position for each pair, and the factor on their cosines and sines."""

    values: Tensor
    scale: float = 1.0


def regimes(settings: RopeSettings, width: int, context: int) -> tuple[Frequencies, Frequencies, int | None]:
    """The frequencies up to a threshold of length, those past it, and the threshold if there is one."""
    plain = 1.0 / settings.rope_theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
    original = settings.original_max_position_embeddings or context
    factor = settings.factor or context / original
    if settings.rope_type == "longrope":
        short, long = (_longrope(settings, name, plain, factor, original) for name in _NEEDED["longrope"])
        return short, long, original
    only = _FIXED[settings.rope_type](settings, plain, factor, original, width)
    return only, only, None


def yarn_gain(factor: float, weight: float = 1.0) -> float:
    return 1.0 + 0.1 * weight * math.log(max(factor, 1.0))


def _llama3(settings: RopeSettings, plain: Tensor, factor: float, original: int, width: int) -> Frequencies:
    low = settings.low_freq_factor
    high = settings.high_freq_factor
    assert low and high
    turns = original * plain / (2 * math.pi)
    kept = ((turns - low) / (high - low)).clamp(0, 1) if high > low else (turns >= low).float()
    return Frequencies(torch.lerp(plain / factor, plain, kept))


def _yarn(settings: RopeSettings, plain: Tensor, factor: float, original: int, width: int) -> Frequencies:
    def pair_with(turns: float) -> float:
        return width / 2 * math.log(original / (2 * math.pi * turns), settings.rope_theta)

    first = pair_with(settings.beta_fast or 32)
    last = pair_with(settings.beta_slow or 1)
    if settings.truncate:
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, width - 1)
    stretched = ((torch.arange(len(plain)) - first) / (last - first or 1e-3)).clamp(0, 1)
    scale = settings.attention_factor
    if scale is None and settings.mscale and settings.mscale_all_dim:
        scale = yarn_gain(factor, settings.mscale) / yarn_gain(factor, settings.mscale_all_dim)
    return Frequencies(torch.lerp(plain, plain / factor, stretched), yarn_gain(factor) if scale is None else scale)


def _proportional(settings: RopeSettings, plain: Tensor, factor: float, original: int, width: int) -> Frequencies:
    turning = torch.arange(len(plain)) < (settings.partial_rotary_factor or 1.0) * width // 2
    return Frequencies(plain * turning / (settings.factor or 1.0))


def _longrope(settings: RopeSettings, name: str, plain: Tensor, factor: float, original: int) -> Frequencies:
    divisors = getattr(settings, name)
    if len(divisors) != len(plain):
        raise OptionError(f"{name} has {len(divisors)} entries for {len(plain)} rotary pairs", "rope.settings")
    scale = settings.attention_factor
    if scale is None:
        scale = math.sqrt(1 + math.log(max(factor, 1.0), max(original, 2)))
    return Frequencies(plain / torch.tensor(divisors, dtype=torch.float32), scale)


_FIXED: dict[str, Callable[[RopeSettings, Tensor, float, int, int], Frequencies]] = {
    "default": lambda settings, plain, *_: Frequencies(plain),
    "dynamic": lambda settings, plain, *_: Frequencies(plain),
    "linear": lambda settings, plain, factor, *_: Frequencies(plain / factor),
    "llama3": _llama3,
    "yarn": _yarn,
    "proportional": _proportional,
}
