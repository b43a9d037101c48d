"""Operations that carry a state from row to row.

They share one protocol. A sequence starts from state[source slot], or from zeros. The state after a row goes to that
row's save slot, and the last to the target slot. A slot that one sequence writes is touched by no other of the batch.
"""

from dataclasses import dataclass

from torch import Tensor

from specloom.kernels.batch import Batch
from specloom.kernels.ops.base import Activation, Op

__all__ = ["Convolve", "DeltaRule", "Scan"]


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
