"""Rotary positions, the KV cache and attention."""

from dataclasses import dataclass

import torch
from torch import Tensor

from specloom.kernels.batch import PAGE_SIZE, Batch
from specloom.kernels.layouts import Layout
from specloom.kernels.ops.base import Op

__all__ = ["Angles", "Attend", "AttendRounded", "ExpandPages", "Rotate", "WritePages"]


@dataclass(eq=False)
class Angles(Op):
    """out[t] = scale * (cos, sin) of the float32 product positions[t] * frequencies.

    Rows whose horizon is past `threshold` take the second row of frequencies and the second scale.
    Each position is first rounded down to a multiple of `block`, and then moved by the pair's entry of `shifts`.
    """

    batch: Batch
    frequencies: Tensor  # [2, pairs]
    scales: tuple[float, float]
    threshold: int
    out: Tensor  # [T, 2, pairs]
    block: int = 1
    shifts: Tensor | None = None  # int32 [T, pairs]. With them, each pair can follow an axis of its own

    def __post_init__(self) -> None:
        self._require(self.block > 0, "a block must hold a position")
        self._expect(self.shifts, len(self.out), self.out.shape[-1])
        self._expect(self.frequencies, 2, self.out.shape[-1])
        self._expect(self.out, self.batch.shape.tokens, 2, self.frequencies.shape[1])


@dataclass(eq=False)
class Rotate(Op):
    """In place: (a, b) becomes (a cos - b sin, b cos + a sin).

    Pair i is channels (i, i + pairs), or if interleaved, (2i, 2i + 1).
    """

    x: Tensor  # [T, heads, 2 * pairs]
    angles: Tensor  # [T, 2, pairs]
    interleaved: bool

    def __post_init__(self) -> None:
        self._expect(self.x, len(self.angles), self.x.shape[1], 2 * self.angles.shape[-1])
        self._expect(self.angles, len(self.x), 2, self.x.shape[2] // 2)


@dataclass(eq=False)
class WritePages(Op):
    """Store each row in the KV cache, at its position in its sequence. A row whose page is NONE is not stored.

    int8 pages hold round(x / scale), where a head's scale is its largest |x| / 127, or 1 if that is 0.
    """

    batch: Batch
    table: Tensor  # [sequences, table_width]
    x: Tensor  # [T, heads, width]
    pages: Tensor  # [pages, heads, PAGE_SIZE, width]
    scales: Tensor | None = None  # float32 [pages, heads, PAGE_SIZE], for int8 pages

    def __post_init__(self) -> None:
        _, heads, width = self.x.shape
        self._expect_scales(self.pages, self.scales)
        self._expect(self.table, self.batch.shape.sequences, self.batch.shape.table_width)
        self._expect(self.x, self.batch.shape.tokens, heads, width)
        self._expect(self.pages, len(self.pages), heads, PAGE_SIZE, width)


@dataclass(eq=False)
class ExpandPages(Op):
    """Forms some heads' keys and values from a cache of latent vectors, for all of the batch's first sequence.

    An entry is a latent vector, then channels that all keys share. Head h's key is latent @ k[h], then those channels.
    Its value is v[h] @ latent. The results go to pages in order from the first.
    """

    batch: Batch
    table: Tensor  # [sequences, table_width]
    pages: Tensor  # [pages, 1, PAGE_SIZE, rank + shared]
    k: Layout  # a [rank, key_dim] for every head
    v: Layout  # a [value_dim, rank] for every head
    first_head: int
    keys: Tensor  # [enough pages, heads, PAGE_SIZE, key_dim + shared], of the weights' type
    values: Tensor  # [enough pages, heads, PAGE_SIZE, value_dim]
    scales: Tensor | None = None  # if `pages` are int8, as in WritePages

    key_scales = None  # the results are never int8
    value_scales = None

    def __post_init__(self) -> None:
        count, heads, _, key_width = self.keys.shape
        shared = key_width - self.k.columns
        self._require(self.k.scheme is None and self.v.scheme is None, "its weights must not be quantised")
        self._require(self.k.count == self.v.count and self.k.rows == self.v.columns, "its weights do not match")
        self._require(shared >= 0 and 0 <= self.first_head <= self.k.count - heads, "its results do not fit")
        self._require(self.keys.dtype == self.values.dtype != torch.int8, "its results must be of one float type")
        self._expect_scales(self.pages, self.scales)
        self._expect(self.table, self.batch.shape.sequences, self.batch.shape.table_width)
        self._expect(self.pages, len(self.pages), 1, PAGE_SIZE, self.k.rows + shared)
        self._expect(self.keys, count, heads, PAGE_SIZE, key_width)
        self._expect(self.values, count, heads, PAGE_SIZE, self.v.rows)


@dataclass(eq=False)
class Attend(Op):
    """Attention over KV cache pages that already hold this step's keys and values.

    Query head h reads key head h // (heads / kv_heads). A score is scale * q.k, then soft-capped,
    then plus slopes[h] * (key position - query position). Pages hold garbage, NaN included,
    wherever no visible key was written, and table entries wholly behind the window may be NONE.

    With `chosen`, a row sees only the keys of those blocks, of which there must be at least one.

    A row sees no later key, except with `both_ways` or `spans`. Those keys must belong to this step too.
    Along a sequence, neither the first key that a row sees nor the last may fall.
    """

    batch: Batch
    table: Tensor  # [sequences, table_width]
    q: Tensor  # [T, heads, key_width]
    keys: Tensor  # [pages, kv_heads, PAGE_SIZE, key_width]
    values: Tensor  # [pages, kv_heads, PAGE_SIZE, value_width]; may be a view of `keys`
    out: Tensor  # [T, heads, value_width]
    scale: float
    window: int | None = None  # keys visible, the query's own included
    chunk: int | None = None  # only keys with the query's position // chunk are visible
    soft_cap: float | None = None
    slopes: Tensor | None = None  # [heads]
    sinks: Tensor | None = None  # [heads]: a score that joins the softmax and has no value
    key_scales: Tensor | None = None  # for int8 pages, as in WritePages
    value_scales: Tensor | None = None
    chosen: Tensor | None = None  # int32 [T, 1 or kv_heads, most blocks], as TopBlocks writes it
    block: int = 1  # keys in each of those blocks
    distance_bias: Tensor | None = None  # [T, heads, extent]: entry d is added last to the score of the key d back
    row_sinks: Tensor | None = None  # [T, heads], in place of `sinks`
    both_ways: bool = False  # a row sees up to its horizon, and a window reaches as far ahead as it does behind
    spans: Tensor | None = None  # int32 [T, 2]: it sees no position before the first, and later ones up to the second
    bias_ahead: int = 0  # entry d of `distance_bias` is for the key d - bias_ahead back
    bfloat16_model: bool = False  # so a backend may multiply int8 pages in bfloat16, as it may bfloat16 ones

    def __post_init__(self) -> None:
        self._expect_scales(self.keys, self.key_scales)
        self._expect_scales(self.values, self.value_scales)
        _, heads, key_width = self.q.shape
        pages, kv_heads, _, value_width = self.values.shape
        self._require(heads % kv_heads == 0, "the key heads must divide the query heads")
        self._require(all(n is None or n > 0 for n in (self.window, self.chunk)), "no key is visible")
        self._expect(self.table, self.batch.shape.sequences, self.batch.shape.table_width)
        self._expect(self.q, self.batch.shape.tokens, heads, key_width)
        self._expect(self.keys, pages, kv_heads, PAGE_SIZE, key_width)
        self._expect(self.values, pages, kv_heads, PAGE_SIZE, value_width)
        self._expect(self.out, len(self.q), heads, value_width)
        self._expect(self.slopes, heads)
        self._expect(self.sinks, heads)
        self._expect(self.row_sinks, len(self.q), heads)
        self._expect(self.spans, len(self.q), 2)
        if self.both_ways or self.spans is not None:
            is_plain = self.chunk is None and self.slopes is None and self.chosen is None
            self._require(is_plain, "a chunk, slopes and chosen keys are for earlier keys alone")
        self._require(self.sinks is None or self.row_sinks is None, "a query has one sink")
        if self.distance_bias is not None:
            self._require(self.chosen is None, "chosen keys have no distances")
            self._expect(self.distance_bias, len(self.q), heads, self.distance_bias.shape[-1])
        if self.chosen is not None:
            _, groups, most = self.chosen.shape
            self._require(groups in (1, kv_heads) and self.block > 0, "the choice does not fit the keys")
            self._require(not (self.window or self.chunk) and self.slopes is None, "chosen keys have no distances")
            self._expect(self.chosen, len(self.q), groups, most)


@dataclass(eq=False)
class AttendRounded(Attend):
    """As Attend, but a score gains slope_scale * (slopes[h] * key position), all in bfloat16 within the brackets."""

    slope_scale: float = 1.0
