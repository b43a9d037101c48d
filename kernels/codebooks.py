"""The tables of the codes that are looked up.

A weight is one of 16 *levels*. Either its code is the number of its level, or a few columns share a code, which picks
the numbers of all their levels from a *grid*. The tables of the codes named iq come from the `gguf` package.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the top bit of a code is its sign

# The quantiles of the normal distribution that QLoRA (Dettmers and others, 2023) gives in its appendix.
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_FP4 = tuple(size / 12 for size in (0, 0.0625, 8, 12, 4, 6, 2, 3))


class Grid(NamedTuple):
    width: int  # columns of an entry
    high: int  # bits of an entry's number above its low byte
    signed: bool  # whether each column has a sign bit of its own, which is the top bit of its level's number
    step: float = 1.0  # multiplies the values that the package has


GRIDS = {
    "iq3_s": Grid(4, 1, True),
    "iq3_xxs": Grid(4, 0, True, 1 / 4),
    "iq2_s": Grid(8, 2, True, 1 / 8),
    "iq2_xs": Grid(8, 1, True, 1 / 8),
    "iq2_xxs": Grid(8, 0, True, 1 / 8),
    "iq1": Grid(8, 4, False),  # the top bit of an entry's number chooses between two shifts of one grid
}


@dataclass(frozen=True)
class Codebook:
    levels: np.ndarray  # float32 [16]
    entries: np.ndarray | None = None  # uint8 [entries, width]

    @cached_property
    def words(self) -> np.ndarray:
        """int32 [entries], for the kernels. Byte j holds column j, and above it any column j + 4."""
        assert self.entries is not None
        quads = np.ascontiguousarray(self.entries).view(np.int32)
        return quads[:, 0] | quads[:, 1] << 4 if quads.shape[1] == 2 else quads[:, 0].copy()


@cache
def codebook(code: str) -> Codebook | None:
    """None for integers and for e4m3."""
    if code == "iq4":
        return Codebook(_levels(_package("IQ4_NL").kvalues))
    if code == "iq1":
        values, entries = _grid("IQ1_S")
        shift = _package("IQ1_S").delta
        return Codebook(_levels(values + shift, values - shift), np.concatenate([entries, entries | 8]))
    if code in GRIDS:
        values, entries = _grid(code.upper())
        return Codebook(_mirrored(values * GRIDS[code].step), entries)
    levels = {"sign": _levels((-1, 1)), "e2m1": _mirrored(E2M1), "fp4": _mirrored(_FP4), "nf4": _levels(_NF4)}
    return Codebook(levels[code]) if code in levels else None


def _levels(first: Any, from_eight: Any = ()) -> np.ndarray:
    levels = np.zeros(16, np.float32)
    levels[: len(first)] = first
    levels[8 : 8 + len(from_eight)] = from_eight
    return levels


def _mirrored(sizes: Any) -> np.ndarray:
    return _levels(sizes, -np.array(sizes, np.float32))


def _grid(name: str) -> tuple[np.ndarray, np.ndarray]:
    """The few values that occur in a grid, and its entries as places among those."""
    kind = _package(name)
    kind.init_grid()
    values = np.array(kind.grid_map, np.float32)
    return values, np.searchsorted(values, kind.grid.reshape(kind.grid_shape)).astype(np.uint8)


def _package(name: str) -> Any:
    import gguf  # it is slow to import, and most models have no use for it

    return getattr(gguf.quants, name)
