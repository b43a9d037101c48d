"""Mixtures of experts."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from specloom.kernels.layouts import Layout
from specloom.kernels.ops.base import Activation, Op

__all__ = ["Experts", "Route", "Scoring"]

Scoring = Literal["softmax", "sigmoid", "sqrt_softplus"]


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
    scoring: Scoring = "softmax"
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
