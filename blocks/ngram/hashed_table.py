"""A table whose rows are picked by hashes of the latest few tokens."""

import math
import random
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, count
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from specloom.blocks.core.builder import Builder
from specloom.blocks.core.integers import integers
from specloom.blocks.core.options import Count, Draw, Offset, OptionError, Options
from specloom.blocks.core.parameters import Axis
from specloom.blocks.core.weight_set import Table
from specloom.errors import ConfigError
from specloom.kernels import ops
from specloom.kernels.disk_rows import look_up
from specloom.kernels.tracer import Tracer

MAX_ROWS = 2**31 - 1  # indices are int32
MAX_TOKEN = 2**24  # a slot holds tokens as float32, which is exact up to here


class HashedTableOptions(Options):
    longest: Annotated[Count, Field(ge=2, le=16), Draw(3, 2, 4)]
    """The n-grams that end at a token are looked up, from 2 tokens long to this many."""
    heads: Annotated[Count, Field(le=64), Draw(2, 1, 3)]
    """Hashes of each n-gram. Each has rows of its own in the table."""
    width: Annotated[Count, Draw(36, 18, 72)]
    """The columns of all of a token's rows together."""
    buckets: Annotated[Count, Draw(50, 11, 200)]
    """Each head has a prime number of rows: the first from this that no earlier head or layer has."""
    pad_to: Annotated[Count, Draw(1, 8, 128)] = 1
    """The table's rows are rounded up to a multiple of this."""
    boundary: Annotated[Offset, Field(le=MAX_TOKEN), Draw(2, 0, 5)]
    """The token that ends a document. It stands in for all before it, and for those before the start."""


@dataclass(frozen=True)
class _LastPrime:
    value: int


class HashedTable:
    """Every rank has all of it. The latest tokens live in the sequence's slot."""

    def __init__(self, options: HashedTableOptions, builder: Builder) -> None:
        self.boundary = options.boundary
        self.shape = (options.longest - 1, options.heads)
        heads = Axis("heads", math.prod(self.shape), options=("longest",))
        if options.width % heads.count:
            raise OptionError(
                f"{heads.count} n-gram heads do not divide {options.width} columns", "width", "heads", "longest"
            )
        sizes = _sizes(heads.count, options.buckets, builder)
        *offsets, total = accumulate(sizes, initial=0)
        rows = Axis("buckets", total + -total % options.pad_to, options=("heads", "longest", "pad_to"))
        if rows.size > MAX_ROWS:
            raise OptionError(f"the table passes the limit of {MAX_ROWS:,} rows", "buckets", "heads", "longest")
        self.table = builder.matrix({"table": rows}, Axis("width", options.width // heads.count))
        builder.weights.tables.append(Table(builder.weights.bands[self.table][0]))

        draws = random.Random(builder.place.layer or 0)  # for a model that has no checkpoint
        multipliers = [draws.getrandbits(38) | 1 for _ in range(options.longest)]
        self.multipliers = integers(builder, "multipliers", Axis("longest", options.longest), multipliers)
        integers(builder, "sizes", heads, sizes, fixed=True)
        integers(builder, "offsets", heads, offsets, fixed=True)
        self.ranges = builder.constant(
            ("buckets", *sizes), lambda: torch.tensor([sizes, offsets], dtype=torch.int32, device="cpu")
        )
        self.latest = builder.slot(options.longest - 1)

    def forward(self, tracer: Tracer) -> Tensor:
        """Each token's rows side by side, those of the shortest n-gram first."""
        batch = tracer.batch
        if batch.bounds.vocabulary > MAX_TOKEN:
            raise ConfigError(f"vocab_size is {batch.bounds.vocabulary:,}, but n-grams allow {MAX_TOKEN:,} tokens.")
        halves = self.multipliers.data.view(torch.int32).view(-1, 2)
        sizes, offsets = self.ranges.data.view(2, *self.shape)
        rows = tracer.new(batch.shape.tokens, *self.shape, dtype=torch.int32)
        tracer.run(ops.HashNgrams(batch, batch.tokens, halves, sizes, offsets, self.boundary, self.latest.data, rows))
        found = tracer.new(rows.numel(), self.table.columns)
        tracer.run(look_up(self.table.layout, rows.flatten(), found))
        return tracer.mark("table", found.view(len(rows), -1))


def _sizes(heads: int, least: int, builder: Builder) -> list[int]:
    last = builder.values.find("buckets", _LastPrime)
    size = max(least - 1, last.value if last else 1)
    sizes = []
    for _ in range(heads):
        size = _prime_after(size)
        sizes.append(size)
    builder.values.put("buckets", _LastPrime(size))
    return sizes


@lru_cache(4096)
def _prime_after(number: int) -> int:
    return next(n for n in count(number + 1) if all(n % divisor for divisor in range(2, math.isqrt(n) + 1)))
