"""Attention in which each query makes its own bias for each distance, in place of rotary positions."""

from typing import Annotated

from torch import Tensor

from specloom.blocks.attention.grouped_query import Heads
from specloom.blocks.core.block import Block
from specloom.blocks.core.builder import Builder
from specloom.blocks.core.named_values import Value
from specloom.blocks.core.norm import OptionalNorm
from specloom.blocks.core.options import Count, Draw, Flag, OptionError, Options, Positive, Real, Scale
from specloom.blocks.core.parameters import Axis
from specloom.blocks.recurrent.convolution import Taps
from specloom.blocks.recurrent.skip_convolution import DynamicTaps, FixedTaps
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer

Length = Annotated[Positive | None, Draw(2.5, 1.2, 6.0)]
LENGTH_EPS = 1e-6


class DistanceBiasOptions(Options):
    """Each head of `r` weighs the learned `profiles`, each of which has a bias for every distance."""

    profiles: Annotated[Count, Draw(4, 3, 7)]
    """How many there are."""
    extent: Annotated[Count, Draw(6, 3, 17, 40)]
    """How many distances they cover, from 0. Keys further back have no bias."""
    longest: Length = None
    """Each head of `r` is multiplied by `r_gain`, and then shortened to at most this length."""


class LogTemperatureOptions(Options):
    """Multiplies a query's scores, biases included, by 1 + gain * log(max(1, (position + 1) / start))."""

    gain: Annotated[Real, Draw(0.3, 0.1, 0.8)]
    """How fast it grows."""
    start: Annotated[Count, Draw(4, 3, 16, span=True)]
    """The context up to which it is 1."""

    def applied(self, x: Tensor, positions: Tensor) -> Tensor:
        return x * (1 + self.gain * ((positions + 1) / self.start).clamp(min=1).log())[:, None, None]


class KeyConvolutionOptions(Options):
    """The keys, and apart from them the values, become scale * (x + conv(x))."""

    taps: Taps
    """Length of the causal convolution."""
    scale: Scale = 1.0
    """Multiplies the sum."""
    dynamic: Flag = False
    """Each head's taps also get a projection of the token's input."""


class RelativeAttentionOptions(Options):
    heads: Heads
    """Query heads."""
    kv_heads: Annotated[Count, Draw(1, 2, 3, 4, 6)]
    """Key and value heads; they must divide `heads`."""
    head_dim: Annotated[Count, Draw(8, 16, 12, 24, 40)]
    """Width of a head."""
    window: Annotated[Count | None, Draw(4, 2, 7, 16, 17, span=True)] = None
    """How many keys a query sees, its own included. Left out, all before it."""
    scale: Annotated[Positive | None, Draw(0.3, 0.15, 0.55)] = None
    """Multiplies q . k. Left out, 1 / sqrt(head_dim)."""
    distances: DistanceBiasOptions
    """The bias for each distance."""
    temperature: LogTemperatureOptions | None = None
    """A factor that grows with the query's position."""
    conv: KeyConvolutionOptions
    """A convolution over the keys and the values."""
    qk_norm: OptionalNorm = None
    """A norm on each query head, and on each key head after the convolution."""
    longest: Length = None
    """The queries are multiplied by `q_gain`. Each query and key head is then shortened to at most this length."""
    v_norm: OptionalNorm = None
    """A norm on each value head."""
    sinks: Flag = False
    """A projection gives each query a score that joins the softmax and has no value."""
    output_gate: Flag = False
    """Multiplies the heads' outputs by the sigmoid of a projection."""
    kv_inputs: tuple[str, str] | None = None
    """The named values that the keys and the values are projected from. Left out, the block's input."""


class RelativeAttention(Block[RelativeAttentionOptions]):
    """Causal grouped-query attention with a learned bias by distance. Every rank holds it whole.

    Tensors: `q`, `k`, `v`, `r`, `profiles`, `gate`, `sinks`, `out`, `q_norm`, `k_norm`, `v_norm`, `q_gain`, `r_gain`;
    and within `k_conv` and `v_conv`, either `conv`, or `fixed_taps` and `dynamic_taps`.
    """

    options_type = RelativeAttentionOptions
    plan_role = "attention"
    gates = ("profiles", "sinks", "dynamic_taps")
    declares_split = True

    def __init__(self, options: RelativeAttentionOptions, builder: Builder) -> None:
        if options.heads % options.kv_heads:
            raise OptionError(f"{options.kv_heads} key heads do not divide {options.heads} heads", "kv_heads", "heads")
        self.options = options
        distances = options.distances
        each = Axis("heads", options.heads)
        q = Axis("heads", options.heads, options.head_dim, ("head_dim",))
        r = Axis("heads", options.heads, distances.profiles, ("distances.profiles",))
        kv = Axis("kv_heads", options.kv_heads, options.head_dim, ("head_dim",))
        rows = {"q": q, "r": r}
        if options.output_gate:
            rows["gate"] = q
        if options.sinks:
            rows["sinks"] = each
        self.widths = {role: axis.size for role, axis in rows.items()}
        self.inputs = builder.matrix(rows, builder.hidden)
        self.profiles = builder.matrix(
            {"profiles": Axis("distances.extent", distances.extent)}, Axis("distances.profiles", distances.profiles)
        )
        self.out = builder.matrix({"out": builder.hidden}, q)
        self.q_norm = options.qk_norm and builder.norm("q_norm", q, options.qk_norm, shared=True)
        self.k_norm = options.qk_norm and builder.norm("k_norm", kv, options.qk_norm, shared=True)
        self.v_norm = options.v_norm and builder.norm("v_norm", kv, options.v_norm, shared=True)
        self.q_gain = builder.vector("q_gain", q) if options.longest else None
        self.r_gain = builder.vector("r_gain", r) if distances.longest else None

        key_input, value_input = options.kv_inputs or (None, None)
        self.keys = _Convolved("k", kv, key_input, options, builder)
        self.values = _Convolved("v", kv, value_input, options, builder)

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        options = self.options
        self._store(tracer, x)
        parts = dict(zip(self.widths, tracer.linear(x, self.inputs).split([*self.widths.values()], 1), strict=True))
        q = parts["q"].unflatten(1, (options.heads, -1))
        if self.q_norm:
            self.q_norm.forward(tracer, q, out=q)
        if self.q_gain:
            q = _shortened(tracer, q, options.longest, self.q_gain.data)
        q = self._tempered(tracer, q)
        bias = self._distance_bias(tracer, parts["r"].unflatten(1, (options.heads, -1)))
        mixed = self._attend(tracer, q, bias, parts.get("sinks")).flatten(1)
        if options.output_gate:
            mixed = tracer.mark("output_gate", tracer.activate(ops.Activation("sigmoid"), parts["gate"], mixed))
        return tracer.linear(mixed, self.out)

    def _attend(self, tracer: Tracer, q: Tensor, bias: Tensor, sinks: Tensor | None) -> Tensor:
        options = self.options
        attend = ops.Attend(
            tracer.batch,
            tracer.batch.page_tables[options.window],
            q,
            self.keys.pages.data,
            self.values.pages.data,
            tracer.new(*q.shape),
            options.scale or options.head_dim**-0.5,
            window=options.window,
            key_scales=self.keys.pages.scales,
            value_scales=self.values.pages.scales,
            distance_bias=bias,
            row_sinks=sinks,
            bfloat16_model=tracer.bfloat16_model,
        )
        tracer.run(attend)
        return tracer.mark("scores", attend.out)

    def _store(self, tracer: Tracer, x: Tensor) -> None:
        k = self.keys.forward(tracer, x)
        if self.k_norm:
            self.k_norm.forward(tracer, k, out=k)
        self.keys.write(tracer, _shortened(tracer, k, self.options.longest))
        v = self.values.forward(tracer, x)
        if self.v_norm:
            self.v_norm.forward(tracer, v, out=v)
        self.values.write(tracer, v)

    def _distance_bias(self, tracer: Tracer, r: Tensor) -> Tensor:
        """[tokens, heads, extent]."""
        if self.r_gain:
            r = _shortened(tracer, r, self.options.distances.longest, self.r_gain.data)
        r = self._tempered(tracer, r)
        dense = tracer.new(*r.shape)
        tracer.run(ops.Add(r.flatten(1), None, dense.flatten(1)))
        bias = tracer.linear(dense.view(-1, 1, r.shape[2]), self.profiles)
        return tracer.mark("distances", bias.view(*r.shape[:2], -1))

    def _tempered(self, tracer: Tracer, x: Tensor) -> Tensor:
        temperature = self.options.temperature
        return tracer.formula("Temperature", temperature.applied, x, tracer.batch.positions) if temperature else x


class _Convolved:
    """The projection of the keys or of the values, its convolution, and its pages."""

    def __init__(
        self, role: str, heads: Axis, source: str | None, options: RelativeAttentionOptions, builder: Builder
    ) -> None:
        conv = options.conv
        self.window = options.window
        self.heads = heads.count
        self.source = builder.values.get(source, Value, "kv_inputs") if source else None
        if self.source and self.source.shape != (builder.hidden.size,):
            raise OptionError(f'"{source}" does not have the shape of the stream', "kv_inputs")
        self.projection = builder.matrix({role: heads}, builder.hidden)
        kind = DynamicTaps if conv.dynamic else FixedTaps
        self.convolution = kind(heads, conv.taps, conv.scale, builder.within(f"{role}_conv"))
        self.pages = builder.pages(heads.count, heads.unit, self.window)

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        """[tokens, heads, head_dim]."""
        source = self.source.buffer(tracer) if self.source else x
        convolved = self.convolution.forward(tracer, tracer.linear(source, self.projection), source)
        return convolved.unflatten(1, (self.heads, -1))

    def write(self, tracer: Tracer, x: Tensor) -> None:
        table = tracer.batch.page_tables[self.window]
        tracer.run(ops.WritePages(tracer.batch, table, x, self.pages.data, self.pages.scales))


def _shortened(tracer: Tracer, heads: Tensor, longest: float | None, *gain: Tensor) -> Tensor:
    def shorten(x: Tensor, gain: Tensor | None = None) -> Tensor:
        x = x if gain is None else x * gain.view(x.shape[1:])
        return x * (longest / (x.norm(dim=-1, keepdim=True) + LENGTH_EPS)).clamp(max=1)

    return tracer.mark("longest", tracer.formula("Shorten", shorten, heads, *gain)) if longest else heads
