"""Grouped-query attention."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import Field
from torch import Tensor

from specloom.blocks.attention.distance_buckets import BucketOptions, DistanceBuckets
from specloom.blocks.attention.output_gate import GateSpan, OutputGate, OutputGateOptions
from specloom.blocks.attention.rope import Rope, RopeOptions
from specloom.blocks.attention.scores import Scorer, Sight, SparseScorerOptions
from specloom.blocks.core.block import Block
from specloom.blocks.core.builder import Builder, whole
from specloom.blocks.core.cache_layout import Pages
from specloom.blocks.core.norm import Norm, NormOverride, OptionalNorm
from specloom.blocks.core.options import Cap, Count, Draw, Flag, OptionError, Options, Scale, part
from specloom.blocks.core.parameters import Axis
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer

NormSpan = Literal["per_head", "per_head_unshared", "all_heads"]
Heads = Annotated[Count, Field(le=2**16), Draw(2, 4, 1, 3, 6)]


class QkNormOptions(NormOverride):
    """A norm on the queries and on the keys. Its `over` alone will do."""

    over: Annotated[NormSpan, Draw("per_head", "all_heads", "per_head_unshared")] = "per_head"
    """Each head with one gain for all, each head with its own gain, or all heads together."""
    after_rope: Flag = False
    """Normalise after the rotation."""


class ValueOptions(Options):
    """How the values differ from the keys."""

    from_keys: Flag = False
    """The values start as the keys do, before any norm or rotation, and have no projection of their own."""
    dim: Annotated[Count | None, Draw(6, 10, 20)] = None
    """Width of a value head. Left out, `head_dim`."""
    scale: Scale = 1.0
    """Multiplies the values."""
    norm: OptionalNorm = None
    """A norm on each value head."""


class AttentionOptions(SparseScorerOptions):
    heads: Heads
    """Query heads."""
    kv_heads: Annotated[Count | None, Draw(1, 2, 3, 4, 6)] = None
    """Key and value heads; they must divide `heads`. Left out, as many."""
    head_dim: Annotated[Count | None, Draw(8, 16, 12, 24, 40)] = None
    """Width of a head. Left out, hidden_size / heads."""
    bias: Flag = False
    """Whether the projections have biases."""
    out_bias: Annotated[bool | None, Draw(False, True)] = None
    """Whether `out` has one, where that differs."""
    qk_norm: Annotated[QkNormOptions | None, part(over=NormSpan), Draw(False, True)] = None
    """A norm on the queries and on the keys."""
    clip: Cap = None
    """Clamps the queries, keys and values to within this of zero."""
    rope: RopeOptions | None = None
    """Rotary positions."""
    values: ValueOptions = ValueOptions()
    """How the values differ from the keys."""
    shared_kv: Flag = False
    """Project no keys or values, and read those of the latest earlier layer with the same window and chunk."""
    output_gate: Annotated[OutputGateOptions | None, part(over=GateSpan), Draw(False, True)] = None
    """A gate on the heads' outputs."""
    out_norm: OptionalNorm = None
    """A norm over all heads, before `out`."""
    sees: Sight = "earlier"
    """With `all`, a query sees later keys too, and a `window` reaches as far ahead as it does behind.

    With `tile`, a patch of a vision tower sees the patches of its own tile, whose size is `patches.tile`.
    """
    distance_buckets: BucketOptions | None = None
    """A learned term in each score, by the distance of its key."""


class SharedPages(NamedTuple):
    sizes: tuple[int, int, int]  # heads, key width and value width
    keys: Pages
    values: Pages


class Attention(Block[AttentionOptions]):
    """Grouped-query attention.

    Tensors: `q`, `k`, `v`, `gate`, `gate_bias`, `out`, `q_norm`, `k_norm`, `v_norm`, `out_norm`, `sinks`,
    `distance_bias`.
    With `select`: `index_q`, `index_k`, `index_weights`, `index_q_norm`, `index_k_norm`, `index_gate`,
    `index_gate_bias`.
    """

    options_type: ClassVar[type[Options]] = AttentionOptions
    plan_role = "attention"
    gates = ("index_weights",)
    declares_split = True

    def __init__(self, options: AttentionOptions, builder: Builder) -> None:
        self.options = options
        heads = options.heads
        kv_heads = options.kv_heads or options.heads
        if heads % kv_heads:
            raise OptionError(f"{kv_heads} key heads do not divide {heads} heads", "kv_heads", "heads")
        if options.head_dim is None and builder.hidden.size % heads:
            message = f"{heads} heads do not divide a hidden size of {builder.hidden.size}"
            raise OptionError(message, "heads", "hidden_size")
        self.head_dim = head_dim = options.head_dim or builder.hidden.size // heads

        if options.out_norm or (options.qk_norm and options.qk_norm.over == "all_heads"):
            builder = builder.alone()
        value_dim = options.values.dim or head_dim
        value_options = ("head_dim", "values.dim")
        each = builder.split(Axis("heads", heads))
        q = builder.split(Axis("heads", heads, head_dim, ("head_dim",)))
        kv = builder.split(Axis("kv_heads", kv_heads, head_dim, ("head_dim",)), "repeated")
        v = builder.split(Axis("kv_heads", kv_heads, value_dim, value_options), "repeated")
        mixed = builder.split(Axis("heads", heads, value_dim, value_options))
        if options.values.from_keys and v.unit != head_dim:
            raise OptionError("values that come from the keys are as wide", "values.from_keys", "values.dim")
        rows = {"q": q}
        if not options.shared_kv:
            rows |= {"k": kv} if options.values.from_keys else {"k": kv, "v": v}
        biased = list(rows) if options.bias else []
        if gate := options.output_gate:
            rows["gate"] = mixed if gate.over == "per_channel" else each
            biased += ["gate"] * (options.bias if gate.bias is None else gate.bias)
        self.widths = {role: axis.size for role, axis in rows.items()}
        self._declare_inputs(rows, biased, builder)
        self.gate = gate and OutputGate(gate, each, builder)
        value_norm = None if options.shared_kv else options.values.norm
        self.value_norm = value_norm and builder.norm("v_norm", v, value_norm, shared=True)
        self.out_norm = options.out_norm and builder.norm("out_norm", whole(mixed), options.out_norm)
        out_bias = options.bias if options.out_bias is None else options.out_bias
        self.out = builder.matrix({"out": builder.hidden}, mixed, out_bias)

        self.norms: dict[str, Norm] = {}
        if norm := options.qk_norm:
            for role in filter(rows.__contains__, ("q", "k")):
                span = whole(rows[role]) if norm.over == "all_heads" else rows[role]
                self.norms[role] = builder.norm(f"{role}_norm", span, norm, shared=norm.over == "per_head")
        self.rope = Rope(options.rope, head_dim, builder) if options.rope else None
        self.scorer = Scorer(options, each, head_dim**-0.5, builder, options.sees)
        if options.distance_buckets:
            self.scorer.buckets = DistanceBuckets(options.distance_buckets, each, builder)
        self.scorer.declare_selection(options.select, builder.input, kv, self.rope)
        self.keys, self.values = self._pages(kv.count, v.unit, builder)

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        return self.attend(tracer, x, self.project(tracer, x))

    def project(self, tracer: Tracer, x: Tensor) -> dict[str, Tensor]:
        """Those of `q`, `k`, `v` and `gate` that it has, each [tokens, width], before any norm or rotation."""
        parts = tracer.linear(x, self.inputs).split([*self.widths.values()], dim=-1)
        return dict(zip(self.widths, parts, strict=True))

    def attend(self, tracer: Tracer, x: Tensor, parts: Mapping[str, Tensor]) -> Tensor:
        """The rest of `forward`, given what `project` returned or replacements for it. It overwrites `parts`."""
        if not self.options.shared_kv:
            self._store(tracer, parts["k"], parts.get("v"))
        q = self._positioned(tracer, "q", parts["q"])
        self.scorer.select(tracer, x, x)
        mixed = self.scorer.attend(tracer, q, self.keys, self.values).flatten(1)
        if self.gate:
            mixed = tracer.mark("output_gate", self.gate.forward(tracer, parts["gate"], mixed))
        if self.out_norm:
            self.out_norm.forward(tracer, mixed, out=mixed)
        return self._project_out(tracer, mixed)

    def _declare_inputs(self, rows: Mapping[str, Axis], biased: list[str], builder: Builder) -> None:
        self.inputs = builder.matrix(rows, builder.input, biased)

    def _project_out(self, tracer: Tracer, mixed: Tensor) -> Tensor:
        return tracer.linear(mixed, self.out)

    def _pages(self, kv_heads: int, value_dim: int, builder: Builder) -> tuple[Pages, Pages]:
        """For the keys and the values: new ones, which later layers may share, or an earlier layer's."""
        options = self.options
        kind = (options.window, options.chunk)
        sizes = (kv_heads, self.head_dim, value_dim)
        if options.sees != "earlier":
            return self._passing_pages(sizes, builder)
        if not options.shared_kv:
            keys = self.scorer.pages(kv_heads, self.head_dim)
            values = self.scorer.pages(kv_heads, value_dim)
            builder.values.put(kind, SharedPages(sizes, keys, values))
        shared = builder.values.find(kind, SharedPages)
        if shared is None or shared.sizes != sizes:
            raise OptionError("no earlier layer has keys and values of this kind to share", "shared_kv")
        return shared.keys, shared.values

    def _passing_pages(self, sizes: tuple[int, int, int], builder: Builder) -> tuple[Pages, Pages]:
        """No later step reads the keys of a layer that sees both ways, so all such layers write the same pages."""
        if self.options.shared_kv:
            raise OptionError("only layers that see earlier keys can share them", "shared_kv", "sees")
        heads, *widths = sizes
        pages = builder.values.find(sizes, SharedPages)
        if pages is None:
            keys, values = (self.scorer.pages(heads, width) for width in widths)
            pages = builder.values.put(sizes, SharedPages(sizes, keys, values))
        return pages.keys, pages.values

    def _store(self, tracer: Tracer, k: Tensor, v: Tensor | None) -> None:
        if v is None:
            v = tracer.new(*k.shape)
            tracer.run(ops.Add(k, None, v))
        k = self._positioned(tracer, "k", k)
        self._clip(tracer, v)
        if self.value_norm:
            self.value_norm.forward(tracer, v, out=v)
        if self.options.values.scale != 1:
            tracer.run(ops.Add(v, None, v, x_scale=self.options.values.scale))
            tracer.mark("values.scale", v)
        self.scorer.write(tracer, k, self.keys)
        self.scorer.write(tracer, v.unflatten(1, (k.shape[1], -1)), self.values)

    def _positioned(self, tracer: Tracer, role: str, x: Tensor) -> Tensor:
        """Queries or keys, normalised, clipped and rotated in place, as [tokens, heads, head_dim]."""
        heads = x.unflatten(1, (-1, self.head_dim))
        norm = self.norms.get(role)
        after_rope = self.options.qk_norm and self.options.qk_norm.after_rope
        if norm and not after_rope:
            norm.forward(tracer, heads, out=heads)
        self._clip(tracer, x)
        if self.rope:
            self.rope.rotate(tracer, heads)
        if norm and after_rope:
            norm.forward(tracer, heads, out=heads)
        return heads

    def _clip(self, tracer: Tracer, x: Tensor) -> None:
        if self.options.clip:
            tracer.run(ops.Limit(x, self.options.clip, soft=False))
            tracer.mark("clip", x)
