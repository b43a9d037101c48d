"""Choosing the keys that a query sees. `Attend` then takes the choice.

Keys are chosen in blocks: block c holds the `block` positions from c * block. A choice of single keys has blocks of 1.
`R` is some of the batch's rows, so that a long context can be scored a few rows at a time.
"""

from dataclasses import dataclass

from torch import Tensor

from specloom.kernels.batch import PAGE_SIZE, Batch
from specloom.kernels.ops.base import Op

__all__ = ["PoolPages", "ScorePages", "TopBlocks"]


@dataclass(eq=False)
class PoolPages(Op):
    """out[t] = a weighted mean of the keys in row t's block, up to its own. The pages already hold this step's.

    With a bias, the pages have a second head of gates. Each channel's weights are then the softmax over the block of
    gate + bias[channel, position % block]. Without one they are equal.
    """

    batch: Batch
    table: Tensor  # [sequences, table_width]
    pages: Tensor  # [pages, 1 or 2, PAGE_SIZE, width]
    out: Tensor  # [T, width]
    block: int
    bias: Tensor | None = None  # [width, block]
    scales: Tensor | None = None  # for int8 pages, as in WritePages

    def __post_init__(self) -> None:
        width = self.out.shape[-1]
        self._require(self.block > 0, "a block must hold a key")
        self._expect_scales(self.pages, self.scales)
        self._expect(self.table, self.batch.shape.sequences, self.batch.shape.table_width)
        self._expect(self.pages, len(self.pages), 1 if self.bias is None else 2, PAGE_SIZE, width)
        self._expect(self.out, self.batch.shape.tokens, width)
        self._expect(self.bias, width, self.block)


@dataclass(eq=False)
class ScorePages(Op):
    """Scores each block of keys that a row may choose. The rest of `out` is left as it is.

    A key's score is the sum of weights[h] * q[h].k over the heads of a group. If `rectified`, negative products are 0.
    If `pooled`, only complete blocks are candidates, and each has one key, which is stored at its last position.
    Otherwise the row's own block is a candidate too, and a block scores as its best key up to the row's position.

    Pages of pooled keys need only a place for each block. Position p is at p % PAGE_SIZE * depth // PAGE_SIZE.
    """

    table: Tensor  # [sequences, table_width]
    sequence_of: Tensor  # [R]
    positions: Tensor  # [R]
    q: Tensor  # [R, heads, width]
    keys: Tensor  # [pages, 1, depth, width]
    out: Tensor  # float32 [R, groups, blocks]
    block: int = 1
    pooled: bool = False
    rectified: bool = True
    weights: Tensor | None = None  # [R, heads], of the activations' type. None is 1
    key_scales: Tensor | None = None  # for int8 pages, as in WritePages

    def __post_init__(self) -> None:
        rows, heads, width = self.q.shape
        _, groups, blocks = self.out.shape
        self._require(self.block > 0, "a block must hold a key")
        self._require(heads % groups == 0, "the groups must divide the heads")
        self._expect_scales(self.keys, self.key_scales)
        self._expect(self.table, len(self.table), self.table.shape[-1])
        self._expect(self.sequence_of, rows)
        self._expect(self.positions, rows)
        self._expect(self.q, rows, heads, width)
        depth = self.keys.shape[2]
        self._require(depth <= PAGE_SIZE <= depth * (self.block if self.pooled else 1), "keys would share a place")
        self._expect(self.keys, len(self.keys), 1, depth, width)
        self._expect(self.out, rows, groups, blocks)
        self._expect(self.weights, rows, heads)


@dataclass(eq=False)
class TopBlocks(Op):
    """The numbers of each row's `count` best candidates, in rising order, and then NONE. A tie goes to the earlier.

    The candidates are those of ScorePages. The last `local` of them beat all others.
    With `tail`, the row's own block is added if it is not complete.
    """

    positions: Tensor  # [R]
    scores: Tensor  # float32 [R, groups, blocks]
    out: Tensor  # int32 [R, groups, count], and one more column with `tail`
    count: int
    block: int = 1
    pooled: bool = False
    local: int = 0
    tail: bool = False

    def __post_init__(self) -> None:
        rows, groups, blocks = self.scores.shape
        self._require(self.block > 0 and 0 <= self.local <= self.count > 0, "its counts are out of range")
        self._require(self.pooled or not self.tail, "only pooled blocks leave a tail")
        self._expect(self.positions, rows)
        self._expect(self.scores, rows, groups, blocks)
        self._expect(self.out, rows, groups, self.count + self.tail)
