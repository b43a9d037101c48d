"""Attention over keys that each stand for several tokens.

Block i of a sequence is its positions from i * block, and it is complete once its last token has come.
Pages of blocks are [pages, 1, depth, width], where depth is `blocks_per_page(block)`. A block lies in the page of its
last position p, at place p % PAGE_SIZE * depth // PAGE_SIZE. So a page depends only on the tokens up to its end,
which is all that the prefix cache and speculation ask of it.
"""

from dataclasses import dataclass

from torch import Tensor

from specloom.kernels.batch import PAGE_SIZE, Batch
from specloom.kernels.ops.base import Op

__all__ = ["AttendCompressed", "Compress", "WriteBlocks", "blocks_per_page"]


def blocks_per_page(block: int) -> int:
    """The most that can end in one page."""
    return -(-PAGE_SIZE // block)


@dataclass(eq=False)
class Compress(Op):
    """For a row that ends a block, a weighted mean of its tokens' values. For other rows, zeros.

    Each channel has its own softmax over the tokens, of gate + bias[place in the block]. A token has `series` values
    and then as many gates. The mean spans `series` blocks, or as many as there are: the row's own gives its last
    series, the block before it the one before, and so on. The pages already hold this step's tokens.
    """

    batch: Batch
    table: Tensor  # [sequences, table_width]
    pages: Tensor  # [pages, 2 * series, PAGE_SIZE, width]
    scales: Tensor | None  # for int8 pages, as in WritePages
    bias: Tensor  # [block, series, width]
    out: Tensor  # [T, width]

    def __post_init__(self) -> None:
        block, series, width = self.bias.shape
        self._expect_scales(self.pages, self.scales)
        self._expect(self.table, self.batch.shape.sequences, self.batch.shape.table_width)
        self._expect(self.pages, len(self.pages), 2 * series, PAGE_SIZE, width)
        self._expect(self.bias, block, series, width)
        self._expect(self.out, self.batch.shape.tokens, width)


@dataclass(eq=False)
class WriteBlocks(Op):
    """Store each row that ends a block. A row whose page is NONE is not stored."""

    batch: Batch
    table: Tensor  # [sequences, table_width]
    x: Tensor  # [T, width]
    pages: Tensor  # [pages, 1, depth, width]
    scales: Tensor | None  # for int8 pages, as in WritePages
    block: int

    def __post_init__(self) -> None:
        width = self.x.shape[-1]
        self._expect_scales(self.pages, self.scales)
        self._expect(self.table, self.batch.shape.sequences, self.batch.shape.table_width)
        self._expect(self.x, self.batch.shape.tokens, width)
        self._expect(self.pages, len(self.pages), 1, blocks_per_page(self.block), width)


@dataclass(eq=False)
class AttendCompressed(Op):
    """One softmax over the tokens in a window and the complete blocks, or those of them that are chosen.

    Each key is its own value, and serves every head. Both kinds of pages already hold this step's keys.
    """

    batch: Batch
    table: Tensor  # [sequences, table_width], for `keys`
    q: Tensor  # [T, heads, width]
    keys: Tensor  # [pages, 1, PAGE_SIZE, width]
    key_scales: Tensor | None  # for int8 pages, as in WritePages
    window: int  # tokens visible, the query's own included
    block_table: Tensor  # [sequences, table_width], for `pages`
    pages: Tensor  # [pages, 1, depth, width]: the keys of blocks
    scales: Tensor | None
    block: int
    chosen: Tensor | None  # [T, k]: numbers of blocks. NONE, and any that is not complete, is passed over
    sinks: Tensor | None  # [heads]: a score that joins the softmax and has no value
    scale: float
    out: Tensor  # as q

    def __post_init__(self) -> None:
        shape = self.batch.shape
        _, heads, width = self.q.shape
        self._require(self.window > 0, "no key is visible")
        self._require(self.keys.dtype == self.pages.dtype, "its two kinds of pages differ in type")
        self._expect_scales(self.keys, self.key_scales)
        self._expect_scales(self.pages, self.scales)
        self._expect(self.keys, len(self.keys), 1, PAGE_SIZE, width)
        self._expect(self.pages, len(self.pages), 1, blocks_per_page(self.block), width)
        for table in (self.table, self.block_table):
            self._expect(table, shape.sequences, shape.table_width)
        for tensor in (self.q, self.out):
            self._expect(tensor, shape.tokens, heads, width)
        if self.chosen is not None:
            self._expect(self.chosen, shape.tokens, self.chosen.shape[-1])
        self._expect(self.sinks, heads)
