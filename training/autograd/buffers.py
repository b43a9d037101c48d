"""The values of a traced buffer, which operations overwrite in place, as tensors that never change.

A trace's buffers are on the meta device. Each is taken as [rows, columns], and its value is a row of pieces. A write
replaces some pieces, so autograd sees no change in place, and the results of separate projections are never joined.
"""

from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor


class Piece(NamedTuple):
    start: int
    stop: int
    values: Tensor  # [rows, stop - start], in any shape


Pieces = tuple[Piece, ...]  # in the order of their columns


class Window(NamedTuple):
    """The columns of a view: so many `runs` of `width`, one in each `period`."""

    start: int
    width: int
    runs: int = 1
    period: int = 0


class Buffer(NamedTuple):
    rows: int
    columns: int
    pieces: Pieces = ()

    def read(self, view: Tensor) -> tuple[Tensor, "Buffer"]:
        """The view's values, and the buffer with its pieces cut where the view ends."""
        window = self._window(view)
        if window is None:
            flat, cut = self._span(0, self.columns)
            flat = flat.flatten().clone() if flat.storage_offset() else flat.contiguous()
            return flat.as_strided(view.shape, view.stride(), view.storage_offset()), cut
        if window.runs == 1:
            values, cut = self._span(window.start, window.start + window.width)
        else:
            runs, inset, cut = self._runs(window)
            values = runs.narrow(2, inset, window.width)
        shape = [size if stride or not size else 1 for size, stride in zip(view.shape, view.stride(), strict=True)]
        values = values if list(values.shape) == shape else values.reshape(shape)
        return values if values.shape == view.shape else values.expand(view.shape), cut

    def write(self, view: Tensor, values: Tensor) -> "Buffer":
        """`values` may have any shape of the view's size."""
        window = self._window(view)
        if window is None:
            flat = self._span(0, self.columns, values)[0].flatten().to(values.dtype).clone()
            flat = flat.as_strided_scatter(values.reshape(view.shape), view.shape, view.stride(), view.storage_offset())
            return self._with(Piece(0, self.columns, flat))
        if window.runs == 1:
            return self._with(Piece(window.start, window.start + window.width, values))
        runs, inset, cut = self._runs(window, values)
        before, _, after = runs.split([inset, window.width, window.period - inset - window.width], dim=2)
        joined = torch.cat([before, values.reshape(self.rows, window.runs, window.width), after], dim=2)
        start = window.start - inset
        return cut._with(Piece(start, start + window.runs * window.period, joined))

    def _window(self, view: Tensor) -> Window | None:
        return _window(self.rows, self.columns, tuple(view.shape), view.stride(), view.storage_offset())

    def _runs(self, window: Window, like: Tensor | None = None) -> tuple[Tensor, int, "Buffer"]:
        """[rows, runs, period] around the window, and where the window lies in a period."""
        first = max((piece.start for piece in self.pieces if piece.start <= window.start), default=0)
        inset = (window.start - first) % window.period
        start = window.start - inset if inset + window.width <= window.period else window.start
        length = window.runs * window.period
        start = min(start, self.columns - length)
        values, cut = self._span(start, start + length, like)
        return values.reshape(self.rows, window.runs, window.period), window.start - start, cut

    def _span(self, start: int, stop: int, like: Tensor | None = None) -> tuple[Tensor, "Buffer"]:
        """Columns that nothing has written are zeros."""
        cut = self._cut(start, stop)
        inside = [piece for piece in cut.pieces if start <= piece.start < stop]
        if len(inside) == 1 and inside[0][:2] == (start, stop):
            return inside[0].values, cut
        like = self.pieces[0].values if like is None else like
        parts = []
        for piece in inside:
            parts += [like.new_zeros(self.rows, piece.start - start), piece.values.reshape(self.rows, -1)]
            start = piece.stop
        return torch.cat([*parts, like.new_zeros(self.rows, stop - start)], dim=1), cut

    def _cut(self, start: int, stop: int) -> "Buffer":
        """A split's gradient is one concatenation, where that of each slice would be as large as the whole."""
        pieces = []
        for piece in self.pieces:
            edges = [piece.start, *(edge for edge in (start, stop) if piece.start < edge < piece.stop), piece.stop]
            if len(edges) == 2:
                pieces.append(piece)
                continue
            parts = piece.values.reshape(self.rows, -1).split([b - a for a, b in pairwise(edges)], dim=1)
            pieces += map(Piece, edges, edges[1:], parts)
        return self._replace(pieces=tuple(pieces))

    def _with(self, new: Piece) -> "Buffer":
        pieces = self._cut(new.start, new.stop).pieces
        before = [piece for piece in pieces if piece.stop <= new.start]
        after = [piece for piece in pieces if piece.start >= new.stop]
        return self._replace(pieces=(*before, new, *after))


@lru_cache(4096)
def _window(rows: int, columns: int, shape: tuple[int, ...], strides: tuple[int, ...], start: int) -> Window | None:
    """None for a view that is not the same runs of every row."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if size == 1 or not stride:
            continue
        if axes and axes[-1][1] == size * stride:
            size *= axes.pop()[0]
        axes.append((size, stride))
    if rows > 1:
        if not axes or axes[0][0] * axes[0][1] != rows * columns or axes[0][0] % rows:
            return None
        size, stride = axes.pop(0)
        axes = axes if size == rows else [(size // rows, stride), *axes]
    width = axes.pop()[0] if axes and axes[-1][1] == 1 else 1
    if not axes:
        return Window(start, width)
    count, period = axes[0]
    fits = len(axes) == 1 and width < period and count * period <= columns
    return Window(start, width, count, period) if fits else None
