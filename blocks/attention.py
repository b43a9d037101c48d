"""Grouped-query attention."""

from typing import Annotated, Literal

from torch import Tensor

from specloom.blocks.base import Block
from specloom.blocks.norm import Norm, NormOverride
from specloom.blocks.options import Count, Draw, Flag, OptionError, Options, part
from specloom.blocks.parameters import Axis
from specloom.blocks.rope import Rope, RopeOptions
from specloom.blocks.scores import Core, CoreOptions
from specloom.blocks.site import Site, whole
from specloom.kernels import ops
from specloom.kernels.step import Step

NormSpan = Literal["per_head", "per_head_unshared", "all_heads"]
GateSpan = Literal["per_channel", "per_head"]
Heads = Annotated[Count, Draw(2, 4, 1, 3, 6)]


class QkNormOptions(NormOverride):
    """A norm on the queries and on the keys. Its `over` alone will do."""

    over: Annotated[NormSpan, Draw("per_head", "all_heads", "per_head_unshared")] = "per_head"
    """Each head with one gain for all, each head with its own gain, or all heads together."""
    after_rope: Flag = False
    """Normalise after the rotation."""


class OutputGateOptions(Options):
    """Multiplies the heads' outputs by the sigmoid of a projection of the input. Its `over` alone will do."""

    over: Annotated[GateSpan, Draw("per_channel", "per_head")] = "per_channel"
    """One gate for each channel, or for each head."""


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
    rope: RopeOptions | None = None
    """Rotary positions."""
    output_gate: Annotated[OutputGateOptions | None, part(over=GateSpan), Draw(False, True)] = None
    """A sigmoid gate on the heads' outputs."""


class Attention(Block[AttentionOptions]):
    """Causal grouped-query attention. Tensors: `q`, `k`, `v`, `gate`, `out`, `q_norm`, `k_norm`, `sinks`."""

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
        rows = {"q": q, "k": kv, "v": kv}
        if options.output_gate:
            rows["gate"] = q if options.output_gate.over == "per_channel" else Axis("heads", heads)
        self.widths = [axis.size for axis in rows.values()]
        self.inputs = site.matrix(rows, site.hidden, options.bias)
        out_bias = options.bias if options.out_bias is None else options.out_bias
        self.out = site.matrix({"out": site.hidden}, q, out_bias)

        self.norms: list[Norm] = []
        if norm := options.qk_norm:
            for role, axis in (("q_norm", q), ("k_norm", kv)):
                span = whole(axis) if norm.over == "all_heads" else axis
                self.norms.append(site.norm(role, span, norm, shared=norm.over == "per_head"))
        self.rope = options.rope and Rope(options.rope, head_dim, site)
        self.core = Core(options, heads, head_dim**-0.5, site)
        self.keys, self.values = self.core.pages(kv_heads, head_dim), self.core.pages(kv_heads, head_dim)

    def forward(self, step: Step, x: Tensor) -> Tensor:
        q, k, v, *gate = step.linear(x, self.inputs).split(self.widths, dim=-1)
        q, k, v = (heads.unflatten(1, (-1, self.head_dim)) for heads in (q, k, v))
        self._normalize(step, q, k, after_rope=False)
        if self.rope:
            self.rope.rotate(step, q)
            self.rope.rotate(step, k)
        self._normalize(step, q, k, after_rope=True)
        self.core.write(step, k, self.keys)
        self.core.write(step, v, self.values)
        mixed = self.core.attend(step, q, self.keys.data, self.values.data).flatten(1)
        if gate:
            mixed = step.activate(ops.Activation("sigmoid"), gate[0], mixed)
        return step.linear(mixed, self.out)

    def _normalize(self, step: Step, q: Tensor, k: Tensor, after_rope: bool) -> None:
        if self.options.qk_norm and self.options.qk_norm.after_rope == after_rope:
            for norm, heads in zip(self.norms, (q, k), strict=True):
                norm.forward(step, heads, out=heads)
