"""One key for each block of tokens."""

from typing import Annotated

from pydantic import Field
from torch import Tensor

from specloom.blocks.attention.rope import Rope
from specloom.blocks.core.builder import Builder
from specloom.blocks.core.cache_layout import Pages
from specloom.blocks.core.options import Count, Draw, Flag, Options
from specloom.blocks.core.parameters import Axis
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer


class CompressOptions(Options):
    """Each complete block of tokens gets one key: a mean of `kv`, weighted by a softmax of `pool_gate` + `pool_bias`.

    That is normalised, and rotated at the block's first position.
    """

    size: Annotated[Count, Field(le=2**16), Draw(4, 2, 3, 7, 20, span=True)]
    """Tokens in a block."""
    overlap: Flag = False
    """The mean takes in the block before too. Each token then has a second `kv` and gate, for the later block."""


class Compressor:
    """Makes and stores the keys. `window` is that of the layer's other pages, whose group it shares if it can."""

    def __init__(self, options: CompressOptions, key: Axis, rope: Rope, window: int, builder: Builder) -> None:
        self.size = options.size
        self.series = 2 if options.overlap else 1
        self.width = key.size
        self.rope = rope
        self.name = builder.place.name_of("pooled")
        projected = Axis(key.name, self.series, key.size, ("compress.overlap",))
        places = Axis("compress.size", options.size, projected.size, (key.name, "compress.overlap"))
        self.inputs = builder.matrix({"kv": projected, "pool_gate": projected}, builder.hidden)
        self.pool_bias = builder.vector("pool_bias", places)
        self.norm = builder.norm("norm", key)

        # Tokens wait here until their blocks are complete. Pages, unlike a slot, can be rolled back to any token.
        self.group = max(window, self.series * options.size)
        self.waiting = builder.pages(2 * self.series, key.size, self.group)
        self.keys = Pages((1, ops.blocks_per_page(options.size), key.size))
        builder.cache_layout.pages.append((self.keys, None))

    def forward(self, tracer: Tracer, x: Tensor) -> None:
        batch = tracer.batch
        waiting = self.waiting
        table = batch.page_tables[self.group]
        projected = tracer.linear(x, self.inputs).unflatten(1, (-1, self.width))
        tracer.run(ops.WritePages(batch, table, projected, waiting.data, waiting.scales))

        key = tracer.new(len(x), self.width)
        bias = self.pool_bias.data.view(self.size, self.series, self.width)
        tracer.run(ops.Compress(batch, table, waiting.data, waiting.scales, bias, key))
        self.norm.forward(tracer, tracer.mark(self.name, key), out=key)
        self.rope.rotate(tracer, key[:, None, -self.rope.width :], block=self.size)
        tracer.run(ops.WriteBlocks(batch, batch.page_tables[None], key, self.keys.data, self.keys.scales, self.size))
