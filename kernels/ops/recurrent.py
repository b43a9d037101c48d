"""Operations that carry a state from row to row.

They share one protocol. A sequence starts from state[source slot], or from zeros. The state after a row goes to that
row's save slot, and the last to the target slot. A slot that one sequence writes is touched by no other of the batch.
"""

from dataclasses import dataclass

from torch import Tensor

from specloom.kernels.batch import Batch
from specloom.kernels.ops.base import Activation, Op

__all__ = ["ChannelDeltaRule", "ChannelScan", "Convolve", "DeltaRule", "Scan"]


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
class ChannelDeltaRule(Op):
    """The gated delta rule with a decay for each channel of a key, which is a row of the state.

    q and k are normalised as in `DeltaRule`. For each row, with rate = exp(log_rate) and g = decay + decay_bias:
        S *= exp(-rate * softplus(g)), or exp(log_decay_floor * sigmoid(rate * g)) if there is a floor
        S += outer(k, sigmoid(beta) * (v - k @ S))
        out = q @ S
    """

    batch: Batch
    q: Tensor  # [T, heads, key_width]
    k: Tensor  # as q
    v: Tensor  # [T, heads, value_width]
    decay: Tensor  # as q
    beta: Tensor  # [T, heads]
    log_rate: Tensor  # [heads]
    decay_bias: Tensor  # [heads, key_width]
    state: Tensor  # [slots, heads, key_width, value_width]
    out: Tensor  # as v
    log_decay_floor: float | None = None

    def __post_init__(self) -> None:
        rows = self.batch.shape.tokens
        _, heads, key_width = self.q.shape
        width = self.v.shape[2]
        self._require(self.log_decay_floor is None or self.log_decay_floor < 0, "the floor must be negative")
        for tensor in (self.q, self.k, self.decay):
            self._expect(tensor, rows, heads, key_width)
        for tensor in (self.v, self.out):
            self._expect(tensor, rows, heads, width)
        self._expect(self.beta, rows, heads)
        self._expect(self.log_rate, heads)
        self._expect(self.decay_bias, heads, key_width)
        self._expect(self.state, self.batch.bounds.slots, heads, key_width, width)


@dataclass(eq=False)
class ChannelScan(Op):
    """The selective state-space scan with a step for each channel, and a decay for each entry of the state.

    For each row, with dt = softplus(step):
        S = S * exp(-exp(log_rate) * dt) + outer(b, dt * x)
        out = c @ S + skip * x
    """

    batch: Batch
    x: Tensor  # [T, channels]
    b: Tensor  # [T, state_size]
    c: Tensor  # as b
    step: Tensor  # as x
    log_rate: Tensor  # [state_size, channels]
    skip: Tensor  # [channels]
    state: Tensor  # [slots, state_size, channels]
    out: Tensor  # as x

    def __post_init__(self) -> None:
        rows = self.batch.shape.tokens
        size, channels = self.log_rate.shape
        for tensor in (self.x, self.step, self.out):
            self._expect(tensor, rows, channels)
        for tensor in (self.b, self.c):
            self._expect(tensor, rows, size)
        self._expect(self.log_rate, size, channels)
        self._expect(self.skip, channels)
        self._expect(self.state, self.batch.bounds.slots, size, channels)
