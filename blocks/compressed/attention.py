"""Attention over a window of tokens, and over one key for each earlier block of them."""

from typing import Annotated

from torch import Tensor

from specloom.blocks.attention.grouped_query import Heads
from specloom.blocks.attention.rope import Rope, RopeOptions
from specloom.blocks.compressed.compressor import CompressOptions, Compressor
from specloom.blocks.compressed.indexer import BlockIndexer, BlockIndexerOptions
from specloom.blocks.core.block import Block
from specloom.blocks.core.builder import Builder
from specloom.blocks.core.norm import OptionalNorm
from specloom.blocks.core.options import Count, Draw, Flag, OptionError, Options
from specloom.blocks.core.parameters import Axis
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer


class CompressedAttentionOptions(Options):
    heads: Heads
    """Query heads. They all read one key, which is also the value."""
    head_dim: Annotated[Count, Draw(16, 12, 20, 32)]
    """Width of a query head, and of that key."""
    q_rank: Annotated[Count, Draw(18, 11, 34)]
    """Width of the latent vector that the queries come from."""
    head_norm: OptionalNorm = None
    """A norm on each query head."""
    rope: RopeOptions
    """Rotary positions, on the last channels. The output is rotated back by its query's angles."""
    window: Annotated[Count, Draw(4, 2, 7, 16, 17, span=True)]
    """How many tokens a query sees one by one, its own included."""
    sinks: Flag = False
    """A learned score for each head that joins the softmax and has no value."""
    compress: CompressOptions | None = None
    """A query also sees a key for each complete block of tokens."""
    indexer: BlockIndexerOptions | None = None
    """It sees only some of those blocks."""
    out_groups: Annotated[Count, Draw(2, 1, 4)]
    """The heads' outputs are cut into this many groups, and each has its own projection."""
    out_rank: Annotated[Count, Draw(10, 5, 26)]
    """Width of the result of each. `out` reads them all."""


class CompressedAttention(Block[CompressedAttentionOptions]):
    """Attention over a window of tokens and compressed blocks. Past the window, memory grows by one key a block.

    Tensors: `q_latent`, `q_norm`, `q`, `head_norm`, `kv`, `kv_norm`, `sinks`, `group_out`, `out`; `kv`, `pool_gate`,
    `pool_bias` and `norm` within `compressor` and `indexer`; and `q` and `weights` within `indexer`.
    """

    options_type = CompressedAttentionOptions
    plan_role = "attention"
    gates = ("weights",)
    declares_split = True

    def __init__(self, options: CompressedAttentionOptions, builder: Builder) -> None:
        _check(options)
        self.options = options
        key = Axis("head_dim", 1, options.head_dim)
        latent = Axis("q_rank", 1, options.q_rank)
        queries = builder.split(Axis("heads", options.heads, options.head_dim, ("head_dim",)))
        self.inputs = builder.matrix({"q_latent": latent, "kv": key}, builder.hidden)
        self.q_norm = builder.norm("q_norm", latent)
        self.q = builder.matrix({"q": queries}, latent)
        self.head_norm = options.head_norm and builder.norm("head_norm", queries, options.head_norm, shared=True)
        self.kv_norm = builder.norm("kv_norm", key)
        self.sinks = builder.vector("sinks", builder.split(Axis("heads", options.heads))) if options.sinks else None
        self.keys = builder.pages(1, options.head_dim, options.window)

        self.rope = Rope(options.rope, options.head_dim, builder)
        backwards = options.rope.model_copy(update={"reversed": not options.rope.reversed})
        self.inverse_rope = Rope(backwards, options.head_dim, builder)

        self.compressor = None
        self.indexer = None
        if compress := options.compress:
            window = options.window
            self.compressor = Compressor(compress, key, self.rope, window, builder.within("compressor"))
            if options.indexer:
                inner = builder.within("indexer")
                self.indexer = BlockIndexer(options.indexer, compress, latent, self.rope, window, inner)

        groups = builder.split(Axis("out_groups", options.out_groups, options.out_rank, ("out_rank",)))
        group = Axis("group", 1, queries.unsplit.size // options.out_groups, ("heads", "head_dim", "out_groups"))
        self.group_out = builder.per_head("group_out", groups, group)
        self.out = builder.matrix({"out": builder.hidden}, groups)

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        options = self.options
        batch = tracer.batch
        rotating = slice(-self.rope.width, None)
        latent, kv = tracer.linear(x, self.inputs).split([options.q_rank, options.head_dim], dim=1)
        latent = self.q_norm.forward(tracer, latent)
        q = tracer.linear(latent, self.q).unflatten(1, (-1, options.head_dim))
        if self.head_norm:
            self.head_norm.forward(tracer, q, out=q)
        self.rope.rotate(tracer, q[..., rotating])

        kv = self.kv_norm.forward(tracer, kv)[:, None]
        self.rope.rotate(tracer, kv[..., rotating])
        tracer.run(ops.WritePages(batch, batch.page_tables[options.window], kv, self.keys.data, self.keys.scales))
        if self.compressor:
            with tracer.scope():
                self.compressor.forward(tracer, x)
        chosen = self.indexer.forward(tracer, x, latent) if self.indexer else None

        mixed = self._attend(tracer, q, chosen)
        self.inverse_rope.rotate(tracer, mixed[..., rotating])
        groups = tracer.linear(mixed.view(len(x), self.group_out.count, -1), self.group_out)
        return tracer.linear(tracer.mark("group_out", groups.flatten(1)), self.out)

    def _attend(self, tracer: Tracer, q: Tensor, chosen: Tensor | None) -> Tensor:
        batch = tracer.batch
        window = self.options.window
        table = batch.page_tables[window]
        keys = self.keys
        scale = self.options.head_dim**-0.5
        sinks = self.sinks.data if self.sinks else None
        out = tracer.new(*q.shape)
        attend: ops.Op
        if self.compressor:
            blocks = self.compressor.keys
            attend = ops.AttendCompressed(
                batch,
                table,
                q,
                keys.data,
                keys.scales,
                window,
                batch.page_tables[None],
                blocks.data,
                blocks.scales,
                self.compressor.size,
                chosen,
                sinks,
                scale,
                out,
            )
        else:
            attend = ops.Attend(
                batch,
                table,
                q,
                keys.data,
                keys.data,
                out,
                scale,
                window=window,
                sinks=sinks,
                key_scales=keys.scales,
                value_scales=keys.scales,
                bfloat16_model=tracer.bfloat16_model,
            )
        tracer.run(attend)
        return tracer.mark("scores", out)


def _check(options: CompressedAttentionOptions) -> None:
    if options.heads * options.head_dim % options.out_groups:
        message = f"{options.heads} heads of {options.head_dim} do not form {options.out_groups} equal groups"
        raise OptionError(message, "out_groups", "heads", "head_dim")
    if options.indexer and not options.compress:
        raise OptionError("an indexer needs compressed blocks to choose from", "indexer", "compress")
    if options.compress and options.rope.settings.rope_type == "longrope":
        raise OptionError("longrope scaling is not implemented for compressed keys", "rope.settings")
