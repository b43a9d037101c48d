"""Hashed n-gram embeddings."""

from dataclasses import dataclass

from torch import Tensor

from specloom.kernels.batch import Batch
from specloom.kernels.ops.base import Op

__all__ = ["HashNgrams", "MatchGate"]


@dataclass(eq=False)
class HashNgrams(Op):
    """The rows of a table for the n-grams that end at each token. It follows the protocol of recurrent.py.

    Let id[j] be the token j places back. It is `boundary` before the start, and behind any earlier `boundary`.
    In wrapping int64 arithmetic, and with a remainder that is never negative:
        hash of the n-gram = the exclusive or, over j < n, of id[j] * multipliers[j]
        rows[t, n - 2, head] = hash % sizes[n - 2, head] + offsets[n - 2, head]
    """

    batch: Batch
    ids: Tensor  # [T]
    multipliers: Tensor  # [longest, 2]: the halves of an int64, the low one first
    sizes: Tensor  # [longest - 1, heads]
    offsets: Tensor  # as sizes
    boundary: int
    # [slots, longest - 1]: the latest tokens, oldest first. Each is less `boundary`, so that a zero state is a start.
    state: Tensor
    rows: Tensor  # [T, longest - 1, heads]

    def __post_init__(self) -> None:
        past, heads = self.sizes.shape
        self._expect(self.ids, self.batch.shape.tokens)
        self._expect(self.multipliers, past + 1, 2)
        for tensor in (self.sizes, self.offsets):
            self._expect(tensor, past, heads)
        self._expect(self.state, self.batch.bounds.slots, past)
        self._expect(self.rows, self.batch.shape.tokens, past, heads)


@dataclass(eq=False)
class MatchGate(Op):
    """Each group takes as much of one value as its query matches its key.

    With m = q . k / sqrt(width), out = sigmoid(sign(m) * sqrt(max(|m|, floor))) * v.
    """

    q: Tensor  # [T, groups, width]
    k: Tensor  # as q
    v: Tensor  # [T, width]
    floor: float
    out: Tensor  # as q; not an input

    def __post_init__(self) -> None:
        rows, groups, width = self.q.shape
        for tensor in (self.q, self.k, self.out):
            self._expect(tensor, rows, groups, width)
        self._expect(self.v, rows, width)
