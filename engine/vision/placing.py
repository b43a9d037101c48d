"""Where a prompt's images lie among its tokens, and what the text model is given at those positions."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from specloom.blocks.core.inputs import REPLACED, ROTARY_SHIFTS, ROWS, SPANS, WINDOW_SPANS, rows_after
from specloom.engine.schedule.sequence import Sequence as Scheduled
from specloom.errors import RequestError
from specloom.registry.towers import TowerBlueprint


class Piece(NamedTuple):
    """What the tower takes at once: an image, or one of the pieces into which the processor has cut it."""

    key: int  # a hash of its patches. It is negative, so it is no token's id
    height: int  # in patches
    width: int
    rows: Callable[[], Tensor]  # runs the tower, unless its result is cached


class PlacedImages:
    def __init__(self, ids: Sequence[int], pieces: Sequence[Piece], blueprint: TowerBlueprint, vocabulary: int) -> None:
        prompt = blueprint.prompt
        self._tower = blueprint.tower
        self._pieces = pieces
        self._axes = torch.tensor(blueprint.axes, dtype=torch.int64)
        self._span_input = {"all_layers": SPANS, "windows": WINDOW_SPANS}.get(prompt.both_ways or "")
        self._held: dict[int, Tensor] = {}  # the rows of a piece that a step has ended within
        places = [position for position, token in enumerate(ids) if token == prompt.token]
        counts = [self._tower.tokens(piece.height, piece.width) for piece in pieces]
        if len(places) != sum(counts) or 0 in counts:
            raise RequestError(f"the prompt has {len(places):,} image tokens, but its images make {sum(counts):,}.")
        self._places = torch.tensor(places, dtype=torch.int64).split(counts)
        self._extents = [range(int(own[0]), int(own[-1]) + 1) for own in self._places]
        filler = prompt.token if prompt.filler is None else prompt.filler
        filler = filler if filler < vocabulary else 0
        self.tokens = [filler if token == prompt.token else token for token in ids]
        self.uncut = list(_runs(places)) if self._span_input else []
        self._shifts = self._rotary_shifts(len(ids)) if blueprint.axes else None

    def apply_to(self, sequence: Scheduled) -> None:
        sequence.tokens = list(self.tokens)
        sequence.uncut = self.uncut
        sequence.prompt_keys = list(self.tokens)
        for piece, places in zip(self._pieces, self._places, strict=True):
            for position in places.tolist():
                sequence.prompt_keys[position] = piece.key
        if sequence.cacheable:  # another question about the same images starts from there
            sequence.boundaries = {*sequence.boundaries, self._extents[-1].stop}

    def inputs(self, start: int, stop: int) -> dict[str, Tensor]:
        inputs = self._rows(start, stop)
        if self._span_input and inputs:
            spans = inputs[self._span_input] = torch.zeros(stop - start, 2, dtype=torch.int32)
            for run in self.uncut:
                spans[max(0, run.start - start) : max(0, run.stop - start), 1] = run.stop - 1
        if self._shifts is not None and stop > self._extents[0].start:
            positions = torch.arange(start, stop).clamp(max=len(self._shifts) - 1)
            inputs[ROTARY_SHIFTS] = self._shifts[positions][:, self._axes]
        return inputs

    def _rows(self, start: int, stop: int) -> dict[str, Tensor]:
        given = None
        replaced = torch.zeros(stop - start, 1)
        held = self._held
        self._held = {}
        for index, extent in enumerate(self._extents):
            if extent.stop <= start or stop <= extent.start:
                continue
            rows = held[index] if index in held else self._pieces[index].rows()
            if stop < extent.stop:
                self._held[index] = rows
            places = self._places[index]
            inside = (start <= places) & (places < stop)
            given = rows.new_zeros(stop - start, rows.shape[1]) if given is None else given
            given[places[inside] - start] = rows[inside]
            replaced[places[inside] - start] = 1
        if given is None:
            return {}
        first, *later = given.split(self._tower.width, dim=1)
        return {ROWS: first, REPLACED: replaced} | {rows_after(layer): rows for layer, rows in enumerate(later)}

    def _rotary_shifts(self, length: int) -> Tensor:
        """[length + 1, 3]: each token's position on each axis, less its place. The last row serves all later ones."""
        merge = self._tower.patches.options.merge
        shifts = torch.zeros(length + 1, 3, dtype=torch.int64)
        for piece, extent in zip(self._pieces, self._extents, strict=True):
            height = piece.height // merge
            width = piece.width // merge
            if len(extent) != height * width:
                raise RequestError("with positions on several axes, an image's tokens must be next to each other.")
            cells = torch.arange(len(extent))
            offsets = torch.stack([0 * cells, cells // width, cells % width], dim=1)
            shifts[extent.start : extent.stop] += offsets - cells[:, None]
            shifts[extent.stop :] += max(height, width) - len(extent)
        return shifts


def _runs(places: Sequence[int]) -> Iterator[range]:
    for _, group in groupby(enumerate(places), lambda pair: pair[1] - pair[0]):
        run = [position for _, position in group]
        yield range(run[0], run[-1] + 1)


def by_prompt(rows: Sequence[Sequence[int]], pieces: Sequence[Piece], blueprint: TowerBlueprint) -> list[list[Piece]]:
    """Deals out the pieces of a batch, in order, as its prompts have tokens for them."""
    counts = [blueprint.tower.tokens(piece.height, piece.width) for piece in pieces]
    wanted = [row.count(blueprint.prompt.token) for row in rows]
    if sum(wanted) != sum(counts):
        raise RequestError(f"input_ids has {sum(wanted):,} image tokens, but pixel_values makes {sum(counts):,}.")
    dealt: list[list[Piece]] = []
    index = 0
    for left in wanted:
        dealt.append([])
        while left > 0 and index < len(pieces):
            dealt[-1].append(pieces[index])
            left -= counts[index]
            index += 1
    return dealt
