"""`rope_divisors()` in a spec: rotary scaling as a table, for file formats that store it so."""

from typing import Any

from specloom.blocks.attention.rope_scaling import RopeSettings, regimes

_STILL = 1e30  # stands for infinity, for a pair that does not turn
_MAX_WIDTH = 2**16


def rope_divisors(settings: Any, width: int) -> list[float]:
    """How many times slower than its plain frequency each pair turns, among `width` channels."""
    if type(width) is not int or not 0 < width <= _MAX_WIDTH:
        raise ValueError(f"{width!r} channels cannot be rotated")
    scaled = RopeSettings.model_validate(settings)
    if scaled.rope_type == "longrope":
        raise ValueError("longrope has two tables")
    plain = RopeSettings(rope_theta=scaled.rope_theta)
    before, after = (regimes(each, width, 1)[0].values for each in (plain, scaled))
    return (before / after).clamp(max=_STILL).tolist()
