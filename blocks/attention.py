"""Grouped-query attention."""

from dataclasses import replace
from typing import Annotated, Literal

from torch import Tensor

from specloom.blocks.base import Block
from specloom.blocks.norm import Norm, NormOverride, OptionalNorm
from specloom.blocks.options import Cap, Count, Draw, Flag, OptionError, Options, Scale, part
from specloom.blocks.output_gate import GateSpan, OutputGateOptions
from specloom.blocks.parameters import Axis
from specloom.blocks.rope import Rope, RopeOptions
from specloom.blocks.scores import Core, CoreOptions
from specloom.blocks.site import Site, whole
from specloom.kernels import ops
from specloom.kernels.step import Step

NormSpan = Literal["per_head", "per_head_unshared", "all_heads"]
Heads = Annotated[Count, Draw(2, 4, 1, 3, 6)]


class QkNormOptions(NormOverride):
    """A norm on the queries and on the keys. Its `over` alone will do."""

    over: Annotated[NormSpan, Draw("per_head", "all_heads", "per_head_unshared")] = "per_head"
    """Each head with one gain for all, each head with its own gain, or all heads together."""
    after_rope: Flag = False
    """Normalise after the rotation."""


class ValueOptions(Options):
    """How the values differ from the keys."""

    dim: Annotated[Count | None, Draw(6, 10, 20)] = None
    """Width of a value head. Left out, `head_dim`."""
    scale: Scale = 1.0
    """Multiplies the values."""
    norm: OptionalNorm = None
    """A norm on each value head."""


class AttentionOptions(CoreOptions):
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
    output_gate: Annotated[OutputGateOptions | None, part(over=GateSpan), Draw(False, True)] = None
    """A gate on the heads' outputs."""
    out_norm: OptionalNorm = None
    """A norm over all heads, before `out`."""


class Attention(Block[AttentionOptions]):
    """Causal grouped-query attention.

    Tensors: `q`, `k`, `v`, `gate`, `out`, `q_norm`, `k_norm`, `v_norm`, `out_norm`, `sinks`.
    """

    options_type = AttentionOptions

    def __init__(self, options: AttentionOptions, site: Site) -> None:
        self.options = options
        heads, kv_heads = options.heads, options.kv_heads or options.heads
        if heads % kv_heads:
            raise OptionError(f"{kv_heads} key heads do not divide {heads} heads", "kv_heads", "heads")
        if options.head_dim is None and site.hidden.size % heads:
            message = f"{heads} heads do not divide a hidden size of {site.hidden.size}"
            raise OptionError(message, "heads", "hidden_size")
        self.head_dim = head_dim = options.head_dim or site.hidden.size // heads

        q = Axis("heads", heads, head_dim, ("head_dim",))
        kv = Axis("kv_heads", kv_heads, head_dim, ("head_dim",))
        v = Axis("kv_heads", kv_heads, options.values.dim or head_dim, ("head_dim", "values.dim"))
        mixed = replace(v, name="heads", count=heads)
        rows = {"q": q, "k": kv, "v": v}
        biased = list(rows) if options.bias else []
        if gate := options.output_gate:
            rows["gate"] = gate.rows(mixed)
            biased += ["gate"] * (options.bias if gate.bias is None else gate.bias)
        self.widths = [axis.size for axis in rows.values()]
        self.inputs = site.matrix(rows, site.hidden, biased)
        self.value_norm = options.values.norm and site.norm("v_norm", v, options.values.norm, shared=True)
        self.out_norm = options.out_norm and site.norm("out_norm", whole(mixed), options.out_norm)
        out_bias = options.bias if options.out_bias is None else options.out_bias
        self.out = site.matrix({"out": site.hidden}, mixed, out_bias)

        self.norms: list[Norm] = []
        if norm := options.qk_norm:
            for role, axis in (("q_norm", q), ("k_norm", kv)):
                span = whole(axis) if norm.over == "all_heads" else axis
                self.norms.append(site.norm(role, span, norm, shared=norm.over == "per_head"))
        self.rope = options.rope and Rope(options.rope, head_dim, site)
        self.core = Core(options, heads, head_dim**-0.5, site)
        self.keys, self.values = self.core.pages(kv_heads, head_dim), self.core.pages(kv_heads, v.unit)

    def forward(self, step: Step, x: Tensor) -> Tensor:
        options = self.options
        q, k, v, *gate = step.linear(x, self.inputs).split(self.widths, dim=-1)
        q, k = (heads.unflatten(1, (-1, self.head_dim)) for heads in (q, k))
        self._normalize(step, q, k, after_rope=False)
        for projected in (q, k, v) if options.clip else ():
            step.run(ops.Limit(projected.flatten(1), options.clip or 0, soft=False))
        if self.rope:
            self.rope.rotate(step, q)
            self.rope.rotate(step, k)
        self._normalize(step, q, k, after_rope=True)
        if self.value_norm:
            self.value_norm.forward(step, v, out=v)
        if options.values.scale != 1:
            step.run(ops.Add(v, None, v, x_scale=options.values.scale))
        self.core.write(step, k, self.keys)
        self.core.write(step, v.unflatten(1, (k.shape[1], -1)), self.values)
        mixed = self.core.attend(step, q, self.keys.data, self.values.data).flatten(1)
        if options.output_gate:
            mixed = options.output_gate.apply(step, gate[0], mixed)
        if self.out_norm:
            self.out_norm.forward(step, mixed, out=mixed)
        return step.linear(mixed, self.out)

    def _normalize(self, step: Step, q: Tensor, k: Tensor, after_rope: bool) -> None:
        if self.options.qk_norm and self.options.qk_norm.after_rope == after_rope:
            for norm, heads in zip(self.norms, (q, k), strict=True):
                norm.forward(step, heads, out=heads)
