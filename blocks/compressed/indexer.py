"""Choosing the blocks that a query sees, by narrow keys that are compressed as the attention's are."""

from typing import Annotated

import torch
from torch import Tensor

from specloom.blocks.attention.rope import Rope
from specloom.blocks.attention.select import top_blocks
from specloom.blocks.compressed.compressor import CompressOptions, Compressor
from specloom.blocks.core.builder import Builder
from specloom.blocks.core.options import Count, Draw, OptionError, Options
from specloom.blocks.core.parameters import Axis
from specloom.kernels.batch import PAGE_SIZE
from specloom.kernels.tracer import Tracer


class BlockIndexerOptions(Options):
    """A query sees only the blocks with the highest sum over heads of `weights`(x) * relu(q . k)."""

    blocks: Annotated[Count, Draw(3, 1, 2, 6, span=True, ample=240)]
    """How many are chosen."""
    # With few heads, many scores are exactly 0, and transformers breaks such ties in no fixed order.
    heads: Annotated[Count, Draw(17, 19, 23)]
    """The indexer's query heads."""
    head_dim: Annotated[Count, Draw(16, 22, 18, 42)]
    """Width of one, and of its keys."""


class BlockIndexer:
    """`source` is what its queries are projected from. Each rank holds it whole."""

    def __init__(
        self,
        options: BlockIndexerOptions,
        compress: CompressOptions,
        source: Axis,
        rope: Rope,
        window: int,
        builder: Builder,
    ) -> None:
        if rope.width > options.head_dim:
            message = f"an indexer head of {options.head_dim} cannot have {rope.width} channels that rotate"
            raise OptionError(message, "indexer.head_dim", "head_dim", "rope.settings")
        self.options = options
        self.rope = rope
        queries = Axis("indexer.heads", options.heads, options.head_dim, ("indexer.head_dim",))
        self.q = builder.matrix({"q": queries}, source)
        self.weights = builder.matrix({"weights": Axis("indexer.heads", options.heads)}, builder.hidden)
        self.compressor = Compressor(compress, Axis("indexer.head_dim", 1, options.head_dim), rope, window, builder)
        self.reach = (options.blocks + 1) * compress.size - 1  # the longest context in which every block is chosen
        builder.cache_layout.budgets.add(self.reach)
        builder.cache_layout.long_steps = True

    def forward(self, tracer: Tracer, x: Tensor, source: Tensor) -> Tensor | None:
        """The numbers of each row's blocks. None if no sequence of this step can have more than are chosen."""
        with tracer.scope():
            self.compressor.forward(tracer, x)
        if tracer.batch.shape.table_width * PAGE_SIZE <= self.reach:
            return None
        chosen = tracer.new(len(x), 1, self.options.blocks, dtype=torch.int32)
        with tracer.scope():
            q = tracer.linear(source, self.q).unflatten(1, (self.options.heads, -1))
            self.rope.rotate(tracer, q[..., -self.rope.width :])
            weights = tracer.linear(x, self.weights)
            compressor = self.compressor
            top_blocks(tracer, q, compressor.keys, chosen, weights=weights, block=compressor.size, pooled=True)
        return chosen[:, 0]
