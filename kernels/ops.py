"""The operations, as data. Blocks emit them into a tracer; a backend lowers each to a launch.

Every tensor is a view of a fixed buffer whose last axis is contiguous; the other axes may have any
stride, so column slices of a fused projection are read in place. `T` is the rows of the batch.
Activations are float32 on a CPU and of the model's type on a GPU. Small weights, recurrent state,
angles and routing weights are always float32, indices int32, and the KV cache's pages of the model's type.
Building an operation checks its shapes, so a backend never sees ones that disagree.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from specloom.kernels.batch import PAGE_SIZE, Batch
from specloom.kernels.layouts import Layout

Function = Literal["identity", "silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid", "tanh"]


@dataclass(frozen=True)
class Activation:
    """f(x) alone, or f(x) * (y + offset) in a gated unit."""

    function: Function = "identity"
    slope: float = 1.0  # silu only: x * sigmoid(slope * x)
    limit: float | None = None  # first clamps x from above, and y on both sides
    offset: float = 0.0


class Op:
    @property
    def name(self) -> str:
        return type(self).__name__

    def _expect(self, tensor: Tensor | None, *shape: int) -> None:
        if tensor is not None and (tensor.shape != shape or (shape[-1] > 1 and tensor.stride(-1) != 1)):
            raise ValueError(f"{self.name}: {list(tensor.shape)} is not {list(shape)} with dense rows")

    def _expect_scales(self, pages: Tensor, scales: Tensor | None) -> None:
        self._require(pages.is_floating_point() == (scales is None), "int8 pages, and only those, have scales")
        self._expect(scales, *pages.shape[:3])

    def _require(self, holds: bool, what: str) -> None:
        if not holds:
            raise ValueError(f"{self.name}: {what}")


@dataclass(eq=False)
class Embed(Op):
    """out = scale * table[ids + offset], or out += that."""

    table: Layout
    ids: Tensor  # [T]
    out: Tensor  # [T, columns]
    scale: float = 1.0
    offset: int = 0
    accumulate: bool = False

    def __post_init__(self) -> None:
        self._expect(self.ids, len(self.out))
        self._expect(self.out, len(self.ids), self.table.columns)


@dataclass(eq=False)
class Gather(Op):
    """out = x[rows]."""

    x: Tensor  # [T, width]
    rows: Tensor  # [R]
    out: Tensor  # [R, width]

    def __post_init__(self) -> None:
        self._expect(self.x, len(self.x), self.out.shape[1])
        self._expect(self.rows, len(self.out))
        self._expect(self.out, len(self.rows), self.x.shape[1])


@dataclass(eq=False)
class Reorder(Op):
    """out = x[:, columns]."""

    x: Tensor  # [T, width]
    columns: Tensor  # [width]
    out: Tensor  # as x; not x

    def __post_init__(self) -> None:
        self._expect(self.columns, self.x.shape[-1])
        for tensor in (self.x, self.out):
            self._expect(tensor, len(self.x), len(self.columns))


@dataclass(eq=False)
class Linear(Op):
    """out[:, g] = x[:, g] @ weight[g].T + bias[g], for each matrix g of the stack (mostly one)."""

    x: Tensor  # [T, count, columns]
    weight: Layout
    bias: Tensor | None  # [count, rows]
    out: Tensor  # [T, count, rows]

    def __post_init__(self) -> None:
        self._expect(self.x, len(self.x), self.weight.count, self.weight.columns)
        self._expect(self.bias, self.weight.count, self.weight.rows)
        self._expect(self.out, len(self.x), self.weight.count, self.weight.rows)


@dataclass(eq=False)
class Add(Op):
    """out = x_scale * x + y_scale * y. `out` may be either input."""

    x: Tensor  # [T, width]
    y: Tensor | None
    out: Tensor
    x_scale: float = 1.0
    y_scale: float = 1.0

    def __post_init__(self) -> None:
        for tensor in (self.x, self.y, self.out):
            self._expect(tensor, len(self.x), self.x.shape[-1])


@dataclass(eq=False)
class Limit(Op):
    """In place: clamp to [-bound, bound], or if soft, bound * tanh(x / bound)."""

    x: Tensor  # [T, width]
    bound: float
    soft: bool

    def __post_init__(self) -> None:
        self._expect(self.x, len(self.x), self.x.shape[-1])


@dataclass(eq=False)
class Activate(Op):
    """out = activation(x, y). `out` may be an input of its own shape."""

    activation: Activation
    x: Tensor  # [T, width], or with y, [T, groups]: one value for each run of width / groups
    y: Tensor | None  # [T, width]
    out: Tensor  # [T, width]

    def __post_init__(self) -> None:
        rows, width = self.out.shape
        groups = width if self.y is None else self.x.shape[-1]
        self._require(width % groups == 0, "the groups must divide the width")
        self._expect(self.x, rows, groups)
        self._expect(self.y, rows, width)
        self._expect(self.out, rows, width)


@dataclass(eq=False)
class Norm(Op):
    """Normalise the last axis by its root mean square, then out = that * weight + bias.

    With `center` the mean is removed first. A gate multiplies by activation(gate): the input if
    `gate_first`, else the output. `out` may be `x`.
    """

    x: Tensor  # [T, groups, width]
    weight: Tensor | None  # [groups, width]; the stride is 0 where groups share it
    bias: Tensor | None  # as weight
    eps: float
    out: Tensor  # as x
    center: bool = False
    gate: Tensor | None = None  # as x
    gate_activation: Activation = Activation("silu")
    gate_first: bool = False

    def __post_init__(self) -> None:
        rows, groups, width = self.x.shape
        for tensor in (self.x, self.gate, self.out):
            self._expect(tensor, rows, groups, width)
        for tensor in (self.weight, self.bias):
            self._expect(tensor, groups, width)


@dataclass(eq=False)
class Angles(Op):
    """out[t] = scale * (cos, sin) of the float32 product positions[t] * frequencies.

    Rows whose horizon is past `threshold` take the second row of frequencies and the second scale.
    """

    batch: Batch
    frequencies: Tensor  # [2, pairs]
    scales: tuple[float, float]
    threshold: int
    out: Tensor  # [T, 2, pairs]

    def __post_init__(self) -> None:
        self._expect(self.frequencies, 2, self.out.shape[-1])
        self._expect(self.out, self.batch.shape.tokens, 2, self.frequencies.shape[1])


@dataclass(eq=False)
class Rotate(Op):
    """In place: (a, b) becomes (a cos - b sin, b cos + a sin).

    Pair i is channels (i, i + pairs), or if interleaved, (2i, 2i + 1).
    """

    x: Tensor  # [T, heads, 2 * pairs]
    angles: Tensor  # [T, 2, pairs]
    interleaved: bool

    def __post_init__(self) -> None:
        self._expect(self.x, len(self.angles), self.x.shape[1], 2 * self.angles.shape[-1])
        self._expect(self.angles, len(self.x), 2, self.x.shape[2] // 2)


@dataclass(eq=False)
class WritePages(Op):
    """Store each row in the KV cache, at its position in its sequence. A row whose page is NONE is not stored.

    int8 pages hold round(x / scale), where a head's scale is its largest |x| / 127, or 1 if that is 0.
    """

    batch: Batch
    table: Tensor  # [sequences, table_width]
    x: Tensor  # [T, heads, width]
    pages: Tensor  # [pages, heads, PAGE_SIZE, width]
    scales: Tensor | None = None  # float32 [pages, heads, PAGE_SIZE], for int8 pages

    def __post_init__(self) -> None:
        _, heads, width = self.x.shape
        self._expect_scales(self.pages, self.scales)
        self._expect(self.table, self.batch.shape.sequences, self.batch.shape.table_width)
        self._expect(self.x, self.batch.shape.tokens, heads, width)
        self._expect(self.pages, len(self.pages), heads, PAGE_SIZE, width)


@dataclass(eq=False)
class Attend(Op):
    """Causal attention over KV cache pages that already hold this step's keys and values.

    Query head h reads key head h // (heads / kv_heads). A score is scale * q.k, then soft-capped,
    then plus slopes[h] * (key position - query position). Pages hold garbage, NaN included,
    wherever no visible key was written, and table entries wholly behind the window may be NONE.
    """

    batch: Batch
    table: Tensor  # [sequences, table_width]
    q: Tensor  # [T, heads, key_width]
    keys: Tensor  # [pages, kv_heads, PAGE_SIZE, key_width]
    values: Tensor  # [pages, kv_heads, PAGE_SIZE, value_width]; may be a view of `keys`
    out: Tensor  # [T, heads, value_width]
    scale: float
    window: int | None = None  # keys visible, the query's own included
    chunk: int | None = None  # only keys with the query's position // chunk are visible
    soft_cap: float | None = None
    slopes: Tensor | None = None  # [heads]
    sinks: Tensor | None = None  # [heads]: a score that joins the softmax and has no value
    key_scales: Tensor | None = None  # for int8 pages, as in WritePages
    value_scales: Tensor | None = None

    def __post_init__(self) -> None:
        self._expect_scales(self.keys, self.key_scales)
        self._expect_scales(self.values, self.value_scales)
        _, heads, key_width = self.q.shape
        pages, kv_heads, _, value_width = self.values.shape
        self._require(heads % kv_heads == 0, "the key heads must divide the query heads")
        self._require(all(n is None or n > 0 for n in (self.window, self.chunk)), "no key is visible")
        self._expect(self.table, self.batch.shape.sequences, self.batch.shape.table_width)
        self._expect(self.q, self.batch.shape.tokens, heads, key_width)
        self._expect(self.keys, pages, kv_heads, PAGE_SIZE, key_width)
        self._expect(self.values, pages, kv_heads, PAGE_SIZE, value_width)
        self._expect(self.out, len(self.q), heads, value_width)
        self._expect(self.slopes, heads)
        self._expect(self.sinks, heads)


@dataclass(eq=False)
class AttendRounded(Attend):
    """As Attend, but a score gains slope_scale * (slopes[h] * key position), all in bfloat16 within the brackets."""

    slope_scale: float = 1.0


@dataclass(eq=False)
class Route(Op):
    """Score the experts, choose the best `k` by score + bias, and weight them by score alone.

    With groups, only the `top_groups` best are eligible; a group ranks by the sum of its
    `group_best` highest choices. The order within a row of `ids` is free, and ids are in range
    whatever the logits hold.
    """

    logits: Tensor  # [T, experts]
    ids: Tensor  # [T, k]
    weights: Tensor  # [T, k]
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    bias: Tensor | None = None  # [experts]
    groups: int = 1
    top_groups: int = 1
    group_best: int = 1
    renormalize: bool = False  # divide the weights by their sum + eps
    eps: float = 1e-20
    scale: float = 1.0  # applied last

    def __post_init__(self) -> None:
        rows, experts = self.logits.shape
        k = self.ids.shape[1]
        size = experts // self.groups
        self._require(experts % self.groups == 0 and 0 < self.top_groups <= self.groups, "bad groups")
        self._require(0 < k <= size * self.top_groups and 0 < self.group_best <= size, "too few experts")
        self._expect(self.logits, rows, experts)
        self._expect(self.ids, rows, k)
        self._expect(self.weights, rows, k)
        self._expect(self.bias, experts)


@dataclass(eq=False)
class Experts(Op):
    """out[t] = the sum over j of weights[t, j] * MLP(x[t]) by expert ids[t, j]; or out += that.

    `slots` gives each expert's place in the stacks; one at NONE is left to another pass.
    Where `up` has twice the rows that `down` has columns, they are [gate | up] of a gated unit.
    """

    x: Tensor  # [T, hidden]
    ids: Tensor  # [T, k]
    weights: Tensor  # [T, k]
    slots: Tensor  # [experts]
    up: Layout
    up_bias: Tensor | None  # [count, rows]
    down: Layout
    down_bias: Tensor | None  # [count, hidden]
    activation: Activation
    inner: Tensor  # scratch, [T * k, up.rows]
    outer: Tensor  # scratch, [T * k, hidden]
    out: Tensor  # [T, hidden]
    weight_input: bool = False  # the weight multiplies the expert's input, not its output
    accumulate: bool = False

    @property
    def gated(self) -> bool:
        return self.up.rows == 2 * self.down.columns

    def __post_init__(self) -> None:
        rows, k = self.ids.shape
        up = self.up
        down = self.down
        self._require(up.count == down.count and (self.gated or up.rows == down.columns), "stacks differ")
        self._expect(self.x, rows, up.columns)
        self._expect(self.ids, rows, k)
        self._expect(self.weights, rows, k)
        self._expect(self.slots, len(self.slots))
        self._expect(self.up_bias, up.count, up.rows)
        self._expect(self.down_bias, down.count, down.rows)
        self._expect(self.inner, rows * k, up.rows)
        self._expect(self.outer, rows * k, down.rows)
        self._expect(self.out, rows, down.rows)


# The three recurrent operations share one protocol. A sequence starts from state[source slot], or
# from zeros. The state after a row goes to that row's save slot, and the last to the target slot.
# A slot that one sequence writes is touched by no other sequence of the batch.


@dataclass(eq=False)
class Convolve(Op):
    """Causal depthwise convolution: out[t] = activation(bias + sum of weight[j] * x[t - taps + 1 + j])."""

    batch: Batch
    x: Tensor  # [T, channels]
    weight: Tensor  # [taps, channels]
    bias: Tensor | None  # [channels]
    activation: Activation
    state: Tensor  # [slots, taps - 1, channels]: the latest inputs, oldest first
    out: Tensor  # [T, channels]; not x

    def __post_init__(self) -> None:
        taps, channels = self.weight.shape
        for tensor in (self.x, self.out):
            self._expect(tensor, self.batch.shape.tokens, channels)
        self._expect(self.weight, taps, channels)
        self._expect(self.bias, channels)
        self._expect(self.state, self.batch.bounds.slots, taps - 1, channels)


@dataclass(eq=False)
class DeltaRule(Op):
    """The gated delta rule. Value head h reads key head h // (value_heads / key_heads).

    q and k are divided by sqrt(sum of squares + 1e-6), and q by sqrt(key_width) too. For each row:
        S *= exp(-exp(log_rate) * softplus(decay + decay_bias))
        S += outer(k, beta_scale * sigmoid(beta) * (v - k @ S))
        out = q @ S
    """

    batch: Batch
    q: Tensor  # [T, key_heads, key_width]
    k: Tensor  # as q
    v: Tensor  # [T, value_heads, value_width]
    decay: Tensor  # [T, value_heads]
    beta: Tensor  # [T, value_heads]
    log_rate: Tensor  # [value_heads]
    decay_bias: Tensor  # [value_heads]
    state: Tensor  # [slots, value_heads, key_width, value_width]
    out: Tensor  # as v
    beta_scale: float = 1.0

    def __post_init__(self) -> None:
        rows = self.batch.shape.tokens
        _, key_heads, key_width = self.q.shape
        _, heads, width = self.v.shape
        self._require(heads % key_heads == 0, "the key heads must divide the value heads")
        for tensor in (self.q, self.k):
            self._expect(tensor, rows, key_heads, key_width)
        for tensor in (self.v, self.out):
            self._expect(tensor, rows, heads, width)
        for tensor in (self.decay, self.beta):
            self._expect(tensor, rows, heads)
        for tensor in (self.log_rate, self.decay_bias):
            self._expect(tensor, heads)
        self._expect(self.state, self.batch.bounds.slots, heads, key_width, width)


@dataclass(eq=False)
class Scan(Op):
    """The selective state-space scan with one decay a head. Head h reads group h // (heads / groups).

    For each row, with dt = softplus(step + step_bias) clamped to `step_range`:
        S = S * exp(-exp(log_rate) * dt) + outer(b, dt * x)
        out = c @ S + skip * x
    """

    batch: Batch
    x: Tensor  # [T, heads, width]
    b: Tensor  # [T, groups, state_size]
    c: Tensor  # as b
    step: Tensor  # [T, heads]
    log_rate: Tensor  # [heads]
    step_bias: Tensor  # [heads]
    skip: Tensor  # [heads]
    state: Tensor  # [slots, heads, state_size, width]
    out: Tensor  # as x
    step_range: tuple[float, float] = (0.0, float("inf"))

    def __post_init__(self) -> None:
        rows = self.batch.shape.tokens
        _, heads, width = self.x.shape
        _, groups, size = self.b.shape
        self._require(heads % groups == 0, "the groups must divide the heads")
        for tensor in (self.x, self.out):
            self._expect(tensor, rows, heads, width)
        for tensor in (self.b, self.c):
            self._expect(tensor, rows, groups, size)
        self._expect(self.step, rows, heads)
        for tensor in (self.log_rate, self.step_bias, self.skip):
            self._expect(tensor, heads)
        self._expect(self.state, self.batch.bounds.slots, heads, size, width)


@dataclass(eq=False)
class Formula(Op):
    """out = function(*inputs) in plain PyTorch, for mathematics too rare to earn a kernel.

    Floating-point inputs arrive as float32. The function must not read a tensor's values on the host.
    """

    label: str
    function: Callable[..., Tensor]
    inputs: Sequence[Tensor]
    out: Tensor

    @property
    def name(self) -> str:
        return self.label
