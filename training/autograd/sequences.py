"""A padded or packed rectangle of tokens, as the ragged batch that operations take."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from specloom.engine.vision.placing import PlacedImages
from specloom.errors import RequestError
from specloom.kernels.batch import PAGE_SIZE, Batch, Bounds, PageGroup, Shape, Span

Place = Callable[[list[list[int]]], Sequence[PlacedImages | None]]  # deals a batch's images to its sequences


@dataclass(frozen=True)
class Sequences:
    """Padding on the left is a sequence of its own. That on the right follows the tokens, which cannot see it."""

    height: int  # of the rectangle
    lengths: list[int]
    batch: Batch
    spans: list[Span]

    @staticmethod
    def of(
        ids: Tensor,
        mask: Tensor | None,
        positions: Tensor | None,
        limits: tuple[int, int],
        groups: Collection[PageGroup],
        place: Place | None = None,
    ) -> "Sequences":
        """`limits` are the vocabulary and the context. A position of 0 starts a new sequence within its row."""
        vocabulary, context = limits
        tokens = ids.cpu()
        real = torch.ones_like(tokens, dtype=torch.bool) if mask is None else _real(mask.cpu(), ids.shape)
        starts = _starts(real, None if positions is None else positions.cpu())
        edges = [*starts.flatten().nonzero()[:, 0].tolist(), tokens.numel()]
        flat = tokens.flatten().tolist()
        rows = [flat[start:stop] for start, stop in pairwise(edges)]
        placed = place(rows) if place else [None] * len(rows)
        spans = []
        pages = 0
        for (start, stop), row, images in zip(pairwise(edges), rows, placed, strict=True):
            known = images.tokens if images else row
            if not 0 <= min(known) <= max(known) < vocabulary:
                bad = min(known) if min(known) < 0 else max(known)
                raise RequestError(f"input_ids holds {bad}, but the vocabulary has {vocabulary:,} tokens.")
            if stop - start > context:
                raise RequestError(
                    f"a sequence has {stop - start:,} tokens, but the config allows {context:,}. "
                    "To go further, override max_position_embeddings."
                )
            own = range(pages, pages + -(-(stop - start) // PAGE_SIZE))
            horizon = int(real.flatten()[start:stop].sum())
            inputs = images.inputs(0, len(row)) if images else {}
            spans.append(Span(known, 0, horizon, dict.fromkeys(groups, own), outputs=0, inputs=inputs))
            pages = own.stop
        lengths = [len(span.tokens) for span in spans]
        shape = Shape.of(spans)
        batch = Batch(shape, Bounds(vocabulary, context, dict.fromkeys(groups, pages), 1), ids.device)
        batch.fill(spans)
        return Sequences(len(ids), lengths, batch, spans)

    def each(self, function: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
        """`function` takes and returns [sequences, length, ...]. Sequences of one length go through it together."""
        if len(set(self.lengths)) == 1:
            shape = (len(self.lengths), -1)
            return function(*(None if x is None else x.unflatten(0, shape) for x in inputs)).flatten(0, 1)
        apart = [[None] * len(self.lengths) if x is None else x[None].split(self.lengths, dim=1) for x in inputs]
        return torch.cat([function(*own) for own in zip(*apart, strict=True)], dim=1).squeeze(0)


def _real(mask: Tensor, shape: torch.Size) -> Tensor:
    if mask.shape != shape:
        raise RequestError(f"attention_mask is {list(mask.shape)}, but input_ids is {list(shape)}.")
    if not ((mask == 0) | (mask == 1)).all():
        raise RequestError("attention_mask must hold only 0 and 1.")
    return mask.bool()


def _starts(real: Tensor, positions: Tensor | None) -> Tensor:
    """Whether a sequence starts at each token."""
    starts = real.clone()
    starts[:, 1:] &= ~real[:, :-1]
    for row in (starts.sum(1) > 1).nonzero()[:, 0].tolist():
        raise RequestError(f"row {row} of attention_mask has a gap. Padding goes on the left or the right.")
    columns = torch.arange(real.shape[1])
    if positions is not None and positions.shape not in (real.shape, (1, real.shape[1])):
        raise RequestError(f"position_ids is {list(positions.shape)}, but input_ids is {list(real.shape)}.")
    if positions is not None and not (positions == columns).all():
        starts |= real & (positions == 0)
        if (real & (positions != columns - (columns * starts).cummax(1).values)).any():
            raise RequestError("position_ids must count from 0 in each sequence. A 0 starts the next one.")
    starts[:, 0] = True
    return starts
