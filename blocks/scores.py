"""The core that every kind of attention shares: which keys are visible, and how they are scored."""

from typing import Annotated

from torch import Tensor

from specloom.blocks.options import Cap, Count, Draw, Flag, Options, Positive
from specloom.blocks.parameters import Axis
from specloom.blocks.site import Site
from specloom.kernels import ops
from specloom.kernels.layouts import Array
from specloom.kernels.step import Step


class ScoreOptions(Options):
    """Shapes the scores before the softmax."""

    scale: Annotated[Positive | None, Draw(0.3, 0.15, 0.55)] = None
    """Multiplies q . k. Left out, 1 / sqrt(head_dim)."""
    soft_cap: Cap = None
    """Scores become cap * tanh(scores / cap)."""
    sinks: Flag = False
    """A learned score for each head that joins the softmax and has no value."""


class CoreOptions(Options):
    window: Annotated[Count | None, Draw(None, 4, 2, 7, 16, 17)] = None
    """How many keys a query sees, its own included. Left out, all before it."""
    chunk: Annotated[Count | None, Draw(None, 4, 7, 16)] = None
    """A query sees only the keys of its own run of this many positions."""
    scores: ScoreOptions = ScoreOptions()
    """Shapes the scores before the softmax."""


class Core:
    def __init__(self, options: CoreOptions, heads: int, scale: float, site: Site) -> None:
        self.options, self.site = options, site
        self.scale = options.scores.scale or scale
        self.group = min(filter(None, (options.window, options.chunk)), default=None)
        self.sinks = site.vector("sinks", Axis("heads", heads)) if options.scores.sinks else None

    def pages(self, heads: int, width: int) -> Array:
        return self.site.pages(heads, width, self.group)

    def write(self, step: Step, x: Tensor, pages: Array) -> None:
        step.run(ops.WritePages(step.batch, step.batch.page_tables[self.group], x, pages.data))

    def attend(self, step: Step, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        out = step.new(*q.shape[:2], values.shape[-1])
        attend = ops.Attend(
            step.batch,
            step.batch.page_tables[self.group],
            q,
            keys,
            values,
            out,
            self.scale,
            window=self.options.window,
            chunk=self.options.chunk,
            soft_cap=self.options.scores.soft_cap,
            sinks=self.sinks.data if self.sinks else None,
        )
        step.run(attend)
        return out
