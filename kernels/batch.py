"""The ragged batch of one step: which rows belong to which sequence, and where its memory is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

PAGE_SIZE = 16  # tokens in a page of the KV cache
NONE = -1  # in place of a page or a slot

PageGroup = int | None  # the window behind which a group's pages may be released; None keeps all


@dataclass(frozen=True)
class Span:
    """The run of one sequence's tokens that a step computes."""

    tokens: Sequence[int]
    position: int  # of the first token
    horizon: int  # the sequence's whole length so far, which picks the regime of some rotary forms
    pages: Mapping[PageGroup, Sequence[int]]  # entry i holds positions from i * PAGE_SIZE
    source_slot: int = NONE  # recurrent state before the run; NONE is a zero state
    target_slot: int = NONE  # where the state after the run goes; it may equal the source
    saves: Sequence[tuple[int, int]] = ()  # (offset in the run, slot): the state after that token
    outputs: int = 1  # how many of the last tokens need logits
    # By name: a row for each token, for the blocks that ask the tracer for it. A span that lacks one gives zeros.
    inputs: Mapping[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Shape:
    """All that a recording fixes."""

    tokens: int
    sequences: int
    outputs: int
    table_width: int
    inputs: frozenset[str] = frozenset()  # those that any of its spans has

    @staticmethod
    def of(spans: Sequence[Span]) -> "Shape":
        longest = max(span.position + len(span.tokens) for span in spans)
        tokens = sum(len(span.tokens) for span in spans)
        outputs = sum(span.outputs for span in spans)
        inputs = frozenset(name for span in spans for name in span.inputs)
        return Shape(tokens, len(spans), outputs, Shape.width_for(longest), inputs)

    @staticmethod
    def width_for(length: int) -> int:
        """A power of two, and at least 64 pages, so that a growing context seldom needs a new recording."""
        return 1 << max(6, ((length - 1) // PAGE_SIZE).bit_length())

    def padded(self, sequences: int) -> "Shape":
        """Room for `sequences` runs, where this shape's runs are all alike."""
        tokens = self.tokens // self.sequences * sequences
        outputs = self.outputs // self.sequences * sequences
        return replace(self, tokens=tokens, sequences=sequences, outputs=outputs)


@dataclass(frozen=True)
class Bounds:
    """What the indices of a batch must stay below."""

    vocabulary: int
    positions: int
    pages: Mapping[PageGroup, int]
    slots: int


class Batch:
    """Fixed int32 buffers, refilled before each replay. A sequence's rows are adjacent and in order."""

    def __init__(self, shape: Shape, bounds: Bounds, device: torch.device, storage: Tensor | None = None) -> None:
        """In a given `storage` the buffers have no gaps, so that their addresses are linear in the shape's counts."""
        self.shape = shape
        self.bounds = bounds
        sequences = shape.sequences
        sizes = _sizes(shape, bounds)
        # Each part starts on 16 bytes, or a GPU kernel would be compiled again for each alignment.
        alignment = 4 if storage is None else 1
        *offsets, total = accumulate((size + -size % alignment for size in sizes), initial=0)
        places = [slice(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True)]
        self.storage = torch.zeros(total, dtype=torch.int32, device=device) if storage is None else storage
        self._buffer = self.storage[:total]
        parts = [self._buffer[place] for place in places]
        self.tokens, self.positions, self.horizons, self.sequence_of, self.save_slots = parts[:5]
        self.starts, self.source_slots, self.target_slots, self.output_rows = parts[5:9]
        self.page_tables: dict[PageGroup, Tensor] = {
            group: table.view(sequences, -1) for group, table in zip(bounds.pages, parts[9:], strict=True)
        }
        self._staged = np.empty(total, np.int32)
        self._fields = [self._staged[place] for place in places]

    @staticmethod
    def size(shape: Shape, bounds: Bounds) -> int:
        """The entries of `storage` that it takes."""
        return sum(_sizes(shape, bounds))

    def fill(self, spans: Sequence[Span]) -> None:
        """Check every index in `spans`, then copy them to the device in one transfer.

        Fillers take any sequences and rows that are left. Their pages and slots are all NONE, so they store nothing.
        """
        real = len(spans)
        spans = [*spans, *self._fillers(Shape.of(spans))]
        tokens, positions, horizons, sequence_of, saves, starts, sources, targets, outputs = self._fields[:9]
        self._staged.fill(NONE)
        starts[0] = 0
        row = 0
        output = 0
        for index, span in enumerate(spans):
            if index < real:
                self._check(span)
            end = row + len(span.tokens)
            tokens[row:end] = span.tokens
            positions[row:end] = range(span.position, span.position + len(span.tokens))
            horizons[row:end] = span.horizon
            sequence_of[row:end] = index
            for offset, slot in span.saves:
                saves[row + offset] = slot
            starts[index + 1] = end
            sources[index] = span.source_slot
            targets[index] = span.target_slot
            outputs[output : output + span.outputs] = range(end - span.outputs, end)
            for group, table in zip(self.bounds.pages, self._fields[9:], strict=True):
                used = span.pages[group][: self.shape.table_width]
                table.reshape(len(spans), -1)[index, : len(used)] = used
            row = end
            output += span.outputs
        outputs[output:] = 0
        self._buffer.copy_(torch.from_numpy(self._staged))

    def _fillers(self, used: Shape) -> list[Span]:
        count = self.shape.sequences - used.sequences
        rows = self.shape.tokens - used.tokens
        can_fill = rows >= count > 0 or rows == count == 0
        if not can_fill or used.outputs > self.shape.outputs or used.table_width != self.shape.table_width:
            raise ValueError(f"these spans do not make a batch of {self.shape}")
        no_pages = dict.fromkeys(self.bounds.pages, ())
        return [Span([0] * ((rows + index) // count), 0, 0, no_pages, outputs=0) for index in range(count)]

    def _check(self, span: Span) -> None:
        bounds = self.bounds
        length = len(span.tokens)
        end = span.position + length
        _within("token", span.tokens, 0, bounds.vocabulary)
        _within("position", (span.position, end - 1), 0, bounds.positions)
        _within("count of outputs", (span.outputs,), 0, length + 1)
        _within("slot", (span.source_slot, span.target_slot), NONE, bounds.slots)
        for offset, slot in span.saves:
            _within("saved row", (offset,), 0, length)
            _within("slot", (slot,), 0, bounds.slots)
        for window, count in bounds.pages.items():
            first = 0 if window is None else max(0, span.position - window + 1) // PAGE_SIZE
            last = (end - 1) // PAGE_SIZE
            _within("page index", (last,), 0, len(span.pages[window]))
            _within("page", span.pages[window][first : last + 1], 0, count)


def _sizes(shape: Shape, bounds: Bounds) -> list[int]:
    by_row = [shape.tokens] * 5
    by_sequence = [shape.sequences + 1, shape.sequences, shape.sequences]
    tables = [shape.sequences * shape.table_width] * len(bounds.pages)
    return [*by_row, *by_sequence, shape.outputs, *tables]


def _within(what: str, values: Sequence[int], low: int, high: int) -> None:
    if len(values) == 0 or min(values) < low or max(values) >= high:
        raise ValueError(f"a {what} of this batch is missing or outside [{low}, {high})")


def fill_inputs(buffers: Mapping[str, Tensor], spans: Sequence[Span]) -> None:
    for name, buffer in buffers.items():
        buffer.zero_()
        row = 0
        for span in spans:
            if name in span.inputs:
                buffer[row : row + len(span.tokens)] = span.inputs[name]
            row += len(span.tokens)
