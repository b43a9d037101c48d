"""An LSTM whose cell is a matrix and whose input gate is exponential: the mLSTM."""

from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

from specloom.blocks.core.block import Block
from specloom.blocks.core.builder import Builder
from specloom.blocks.core.norm import Epsilon, NormOverride
from specloom.blocks.core.options import Cap, Count, Draw, Flag, Options
from specloom.blocks.core.parameters import Axis
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer


class MatrixLstmOptions(Options):
    heads: Annotated[Count, Draw(2, 3, 6, 1)]
    """Heads, each with a cell of [key_dim, value_dim]."""
    key_dim: Annotated[Count, Draw(8, 5, 16)]
    """Width of a query or key head."""
    value_dim: Annotated[Count, Draw(6, 12, 19)]
    """Width of a value head."""
    bias: Flag = False
    """Whether `q`, `k`, `v`, `gate` and `out` have biases. `input_gate` and `forget_gate` always do."""
    soft_cap: Cap = None
    """Those two become cap * tanh(x / cap)."""
    eps: Epsilon = 1e-6
    """Added to the normaliser."""
    out_norm: NormOverride = NormOverride()
    """The norm on each head's output."""


class MatrixLstm(Block[MatrixLstmOptions]):
    """C = sigmoid(forget_gate) * C + exp(input_gate) * outer(k, v), and n likewise with k alone.

    The result is q @ C / max(|q . n|, 1), for q over sqrt(key_dim), before a norm and a sigmoid gate.
    Tensors: `q`, `k`, `v`, `gate`, `input_gate`, `forget_gate`, `out_norm`, `out`.
    """

    options_type = MatrixLstmOptions
    plan_role = "attention"
    declares_split = True
    gates = ("input_gate", "forget_gate")

    def __init__(self, options: MatrixLstmOptions, builder: Builder) -> None:
        self.options = options
        self.heads = heads = builder.split(Axis("heads", options.heads))
        keys = builder.split(Axis("heads", options.heads, options.key_dim, ("key_dim",)))
        values = builder.split(Axis("heads", options.heads, options.value_dim, ("value_dim",)))
        rows = {"q": keys, "k": keys, "v": values, "gate": values, "input_gate": heads, "forget_gate": heads}
        self.widths = [keys.size, keys.size, values.size, values.size, 2 * heads.size]
        self.inputs = builder.matrix(rows, builder.hidden, options.bias or self.gates)
        self.norm = builder.norm("out_norm", values, options.out_norm)
        self.out = builder.matrix({"out": builder.hidden}, values, options.bias)
        # A head's C with n as a further column, both divided by exp(m); and then m.
        self.state = builder.slot(heads.count, options.key_dim * (options.value_dim + 1) + 1)

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        *qkv, gate, cell_gates = tracer.linear(x, self.inputs).split(self.widths, dim=-1)
        if self.options.soft_cap is not None:
            tracer.run(ops.Limit(cell_gates, self.options.soft_cap, soft=True))
        q, k, v = (part.unflatten(1, (self.heads.count, -1)) for part in qkv)
        mixed = tracer.recur("recurrence", self._recur, self.state, q, k, v, cell_gates, shape=v.shape)
        self.norm.forward(tracer, mixed, out=mixed, gate=gate, gate_activation=ops.Activation("sigmoid"))
        return tracer.linear(mixed.flatten(1), self.out)

    def _recur(self, state: Tensor, q: Tensor, k: Tensor, v: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
        """All the rows at once. Tensors are [heads, rows, ...], and each row is scaled by its own largest weight."""
        q, k, v = (x.transpose(0, 1) for x in (q * q.shape[-1] ** -0.5, k, F.pad(v, (0, 1), value=1.0)))
        cell = state[:, :-1].unflatten(1, (k.shape[-1], -1))
        input_gate, forget_gate = gates.T.chunk(2)
        log_kept = F.logsigmoid(forget_gate).double().cumsum(-1)[..., None]  # differences of float32 sums would cancel
        causal = q.new_ones(len(gates), len(gates), dtype=torch.bool).tril()

        # The logarithms of what the cell, and each row so far, weigh at each row.
        of_cell = log_kept.float() + state[:, -1:, None]
        of_rows = ((log_kept - log_kept.mT).float() + input_gate[:, None]).where(causal, -torch.inf)
        largest = torch.maximum(of_cell, of_rows.amax(-1, keepdim=True))
        cell_weight = torch.exp(of_cell - largest)
        row_weights = torch.exp(of_rows - largest)

        read = cell_weight * (q @ cell) + (row_weights * (q @ k.mT)) @ v
        out = read[..., :-1] / (torch.maximum(read[..., -1:].abs(), torch.exp(-largest)) + self.options.eps)
        cell = cell_weight[:, -1:] * cell + (k * row_weights[:, -1, :, None]).mT @ v
        return out.transpose(0, 1), torch.cat([cell.flatten(1), largest[:, -1]], dim=1)
