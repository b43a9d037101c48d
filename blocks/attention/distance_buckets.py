"""A learned score for each head and each range of distances, behind a query or ahead of it."""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from specloom.blocks.core.builder import Builder
from specloom.blocks.core.options import Count, OptionError, Options
from specloom.blocks.core.parameters import Axis
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer

MAX_CONTEXT = 2**20


class BucketOptions(Options):
    """Adds a learned number to each score, by how far its key lies from the query. Its tensor is `distance_bias`.

    Half of the buckets are for earlier keys, and half for later ones. Within each, the first half hold one distance
    each, and the others grow geometrically.
    """

    count: Annotated[Count, Field(ge=4, multiple_of=4)]
    """How many buckets there are."""
    max_distance: Count
    """The last bucket holds every distance past this."""

    def buckets(self, behind: Tensor) -> Tensor:
        exact = self.count // 4
        distance = behind.abs()
        growth = (distance.clamp(min=exact) / exact).log() / math.log(self.max_distance / exact)
        far = (exact + (growth * exact).long()).clamp(max=2 * exact - 1)
        return distance.where(distance < exact, far) + 2 * exact * (behind < 0)


class DistanceBuckets:
    def __init__(self, options: BucketOptions, heads: Axis, builder: Builder) -> None:
        if options.max_distance <= options.count // 4:
            raise OptionError("it must lie past the buckets of one distance", "distance_buckets.max_distance")
        if builder.context > MAX_CONTEXT:
            raise OptionError(f"the context passes the limit of {MAX_CONTEXT:,} for these", "distance_buckets")
        self.ahead = builder.context - 1
        buckets = Axis("distance_buckets.count", options.count)
        self.table = builder.table("distance_bias", buckets, heads, transposed=True)

        def entries() -> Tensor:
            own = options.buckets(torch.arange(-self.ahead, self.ahead + 1))
            return (torch.arange(heads.count)[:, None] * options.count + own).flatten().int()

        self.entries = builder.constant((options, heads.count), entries)  # of the table, by head and distance

    def biases(self, tracer: Tracer) -> Tensor:
        """[tokens, heads, distances], as `Attend` takes them."""
        table = self.table.data
        entries = self.entries.data
        shape = (len(table), len(entries) // len(table))

        def gather(out: Tensor) -> ops.Op:
            return ops.Gather(table.view(-1, 1), entries, out.view(-1, 1))

        return tracer.keep(self.table, shape, gather, torch.float32).expand(tracer.batch.shape.tokens, *shape)
