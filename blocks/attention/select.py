"""Sparse attention: a small indexer scores the earlier keys, and a query sees only the best of them."""

from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from torch import Tensor

from specloom.blocks.attention.rope import Layout, Rope
from specloom.blocks.core.builder import Builder
from specloom.blocks.core.cache_layout import Pages
from specloom.blocks.core.named_values import Value
from specloom.blocks.core.norm import OptionalNorm
from specloom.blocks.core.options import Count, Draw, Flag, Offset, OptionError, Options, part
from specloom.blocks.core.parameters import Axis
from specloom.kernels import ops
from specloom.kernels.batch import PAGE_SIZE
from specloom.kernels.tracer import Tracer

MOST_SCORES = 2**23  # held at once. A step with more scores its rows a few at a time
Scoring = Literal["weighted", "summed", "per_head"]


class IndexRopeOptions(Options):
    """Rotates the indexer's queries and keys by the angles of the attention's own `rope`."""

    layout: Layout = "half"
    """Whether a pair is one channel from each half, or two neighbours."""
    last: Flag = False
    """Rotate the last channels of each head, and not the first."""


class BlocksOptions(Options):
    """Keys are chosen in blocks of neighbours."""

    size: Annotated[Count, Draw(4, 2, 3, 1, 6)]
    """Keys in a block."""
    pool: Annotated[Literal["max", "mean", "gated"], Draw("max", "mean", "gated")] = "max"
    """With `max`, a block scores as its best key. The others give each complete block one key, at its first position:
    the mean, or a mean weighted by a softmax of `index_gate` + `index_gate_bias`. A query then also sees its own
    unfinished block."""
    norm_pooled: Flag = False
    """`k_norm` comes after the pooling."""
    local: Annotated[Offset, Draw(1, 0, 2)] = 0
    """The latest so many blocks are always among those chosen."""
    counted: Flag = False
    """The budget counts blocks, and not keys."""


class SelectOptions(Options):
    """A query sees only the keys that an indexer scores highest. The indexer has its own cache, of one key a token."""

    budget: Annotated[Count, Draw(12, 4, 6, 24, span=True, ample=240)]
    """How many keys are chosen. It is rounded down to whole blocks."""
    # With few heads, many rectified scores are exactly 0, and transformers breaks such ties in no fixed order.
    heads: Annotated[Count, Draw(16, 13, 19)]
    """The indexer's query heads."""
    head_dim: Annotated[Count, Draw(16, 22, 18, 42)]
    """Width of one."""
    scoring: Annotated[Scoring, Draw("weighted", "summed", "per_head")] = "weighted"
    """`summed` adds relu(q . k) over the heads. `weighted` first multiplies each by a projection of the input.
    With `per_head`, each key head of the attention makes its own choice, by q . k of one indexer head."""
    q_norm: OptionalNorm = None
    """A norm on each of the indexer's query heads."""
    k_norm: OptionalNorm = None
    """A norm on its key."""
    rope: Annotated[IndexRopeOptions | None, part(), Draw(False, True)] = None
    """Rotary positions."""
    blocks: BlocksOptions | None = None
    """Choose blocks of keys. Left out, single keys."""
    reuse: Flag = False
    """Have no indexer, and see the keys that the latest earlier one chose."""


@dataclass(frozen=True)
class Selection:
    """What an indexer leaves for its own attention, and for later layers."""

    blocks: Value  # [groups, most blocks], as ops.TopBlocks writes them
    block: int  # keys in each
    reach: int  # the longest context in which every key is chosen

    def needed(self, tracer: Tracer) -> bool:
        """Whether a sequence of this step may be longer than that."""
        return tracer.batch.shape.table_width * PAGE_SIZE > self.reach


class Indexer:
    """`source` is what its queries are projected from. Each rank holds it whole, unless each key head chooses."""

    def __init__(
        self, options: SelectOptions, source: Axis, kv_heads: Axis, rope: Rope | None, builder: Builder
    ) -> None:
        self.options = options
        self.rope = rope
        self.blocks = blocks = options.blocks or BlocksOptions(size=1)
        self.count = options.budget if blocks.counted else options.budget // blocks.size
        self.pooled = blocks.pool != "max"
        self._check(kv_heads.unsplit.count)

        queries = Axis("select.heads", options.heads, options.head_dim, ("select.head_dim",))
        groups = 1
        if options.scoring == "per_head":
            queries = builder.split(queries, "repeated")
            groups = queries.count
        key = Axis("select.head_dim", 1, options.head_dim)
        rows = {"index_k": key}
        if blocks.pool == "gated":
            rows["index_gate"] = key
        self.entry_width = len(rows) * key.size
        if options.scoring == "weighted":
            rows["index_weights"] = Axis("select.heads", options.heads)
        self.q = builder.matrix({"index_q": queries}, source)
        self.inputs = builder.matrix(rows, builder.input)
        self.q_norm = options.q_norm and builder.norm("index_q_norm", queries, options.q_norm, shared=True)
        self.k_norm = options.k_norm and builder.norm("index_k_norm", key, options.k_norm)
        self.gate_bias = None
        if blocks.pool == "gated":
            self.gate_bias = builder.vector("index_gate_bias", Axis("select.blocks.size", blocks.size), key)

        self.keys = builder.pages(1, key.size)
        # The keys of a block wait here until it is complete. Pages, unlike a slot, can be rolled back to any token.
        self.waiting = builder.pages(self.entry_width // key.size, key.size, blocks.size) if self.pooled else None
        chosen = builder.values.declare("chosen blocks", groups, self.count + self.pooled, dtype=torch.int32)
        reach = self.count * blocks.size + (blocks.size - 1 if self.pooled else 0)
        self.selection = builder.values.put("selection", Selection(chosen, blocks.size, reach))
        builder.cache_layout.budgets.add(reach)
        builder.cache_layout.long_steps = True

    def forward(self, tracer: Tracer, x: Tensor, source: Tensor) -> None:
        """Stores this step's keys, and writes the selection if the step needs one."""
        projected = tracer.linear(x, self.inputs)
        self._store(tracer, projected[:, : self.entry_width].unflatten(1, (-1, self.options.head_dim)))
        if not self.selection.needed(tracer):
            return
        q = tracer.linear(source, self.q).unflatten(1, (-1, self.options.head_dim))
        if self.q_norm:
            self.q_norm.forward(tracer, q, out=q)
        self._rotate(tracer, q)
        top_blocks(
            tracer,
            q,
            self.keys,
            self.selection.blocks.buffer(tracer),
            weights=projected[:, self.entry_width :] if self.options.scoring == "weighted" else None,
            rectified=self.options.scoring != "per_head",
            block=self.blocks.size,
            pooled=self.pooled,
            local=self.blocks.local,
            tail=self.pooled,
        )

    def _store(self, tracer: Tracer, entry: Tensor) -> None:
        """`entry` is [tokens, key and any gate, head_dim]."""
        batch = tracer.batch
        k = entry[:, :1]
        if self.k_norm and not self.blocks.norm_pooled:
            self.k_norm.forward(tracer, k, out=k)
        if self.waiting:
            size = self.blocks.size
            table = batch.page_tables[size]
            tracer.run(ops.WritePages(batch, table, entry, self.waiting.data, self.waiting.scales))
            k = tracer.new(*k.shape)
            bias = self.gate_bias.data if self.gate_bias else None
            tracer.run(ops.PoolPages(batch, table, self.waiting.data, k[:, 0], size, bias, self.waiting.scales))
            tracer.mark("select.blocks.pool", k)
        if self.k_norm and self.blocks.norm_pooled:
            self.k_norm.forward(tracer, k, out=k)
        self._rotate(tracer, k, self.blocks.size if self.pooled else 1)
        tracer.run(ops.WritePages(batch, batch.page_tables[None], k, self.keys.data, self.keys.scales))

    def _rotate(self, tracer: Tracer, x: Tensor, block: int = 1) -> None:
        if self.rope and (options := self.options.rope):
            self.rope.rotate(tracer, x[..., -self.rope.width :] if options.last else x, options.layout, block)

    def _check(self, kv_heads: int) -> None:
        options = self.options
        if not self.count:
            message = f"a budget of {options.budget} keys holds no block of {self.blocks.size}"
            raise OptionError(message, "select.budget", "select.blocks.size")
        if self.blocks.local > self.count:
            message = f"{self.blocks.local} local blocks do not fit in a budget of {self.count}"
            raise OptionError(message, "select.blocks.local", "select.budget")
        if options.scoring == "per_head" and options.heads != kv_heads:
            message = f"{kv_heads} key heads need as many indexer heads, not {options.heads}"
            raise OptionError(message, "select.heads", "kv_heads")
        if options.rope and not self.rope:
            raise OptionError("the attention has no rope for its indexer to use", "select.rope", "rope")
        if options.rope and self.rope and self.rope.width > options.head_dim:
            message = f"an indexer head of {options.head_dim} cannot have {self.rope.width} channels that rotate"
            raise OptionError(message, "select.head_dim", "rope_dim", "head_dim", "rope.settings")


def top_blocks(
    tracer: Tracer,
    q: Tensor,
    keys: Pages,
    out: Tensor,
    *,
    weights: Tensor | None = None,
    rectified: bool = True,
    block: int = 1,
    pooled: bool = False,
    local: int = 0,
    tail: bool = False,
) -> None:
    """Emits ops.ScorePages and ops.TopBlocks, whose fields these are, on as many rows at once as MOST_SCORES allows."""
    batch = tracer.batch
    table = batch.page_tables[None]
    tokens, groups, columns = out.shape
    blocks = -(-batch.shape.table_width * PAGE_SIZE // block)
    # A multiple of 16 rows keeps every slice aligned alike, so that a GPU compiles its kernels once.
    step = max(16, MOST_SCORES // (groups * blocks) // 16 * 16)
    if tracer.choose(lambda shape: shape.tokens > step):
        tracer.fix_shape()
    with tracer.scope():
        buffer = tracer.new(min(step, tokens), groups, blocks, dtype=torch.float32)
        for first in range(0, tokens, step):
            rows = slice(first, first + step)
            positions = batch.positions[rows]
            scores = buffer[: len(positions)]
            score = ops.ScorePages(
                table,
                batch.sequence_of[rows],
                positions,
                q[rows],
                keys.data,
                scores,
                block,
                pooled,
                rectified,
                None if weights is None else weights[rows],
                keys.scales,
            )
            tracer.run(score)
            tracer.run(ops.TopBlocks(positions, scores, out[rows], columns - tail, block, pooled, local, tail))
