"""A multi-token prediction (MTP) stack: a few layers that draft the token after the next, for speculation."""

from dataclasses import dataclass

import torch
from torch import Tensor

from specloom.blocks.core.builder import Builder, whole
from specloom.blocks.core.parameters import Axis
from specloom.blocks.stack.decoder import Decoder
from specloom.kernels.layouts import Array
from specloom.kernels.tracer import Tracer


class Join:
    """join(concat(token_norm(the next token's vector), hidden_norm(the main stack's output)))."""

    def __init__(self, builder: Builder) -> None:
        self.token_norm = builder.norm("token_norm", whole(builder.hidden))
        self.hidden_norm = builder.norm("hidden_norm", whole(builder.hidden))
        self.weight = builder.matrix({"join": builder.hidden}, Axis("hidden_size", 2, builder.hidden.size))
        self.hidden = Array((builder.hidden.size,))  # a row for each of the batch's, written before each step

    def allocate(self, tokens: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        # A runner may pad a batch to as much as twice its rows.
        self.hidden.data = torch.zeros(2 * tokens, *self.hidden.shape, dtype=dtype, device=device)
        return self.hidden.data

    def forward(self, tracer: Tracer, embedded: Tensor) -> Tensor:
        both = tracer.new(len(embedded), self.weight.columns)
        token, hidden = both.chunk(2, dim=1)
        self.token_norm.forward(tracer, embedded, out=token)
        self.hidden_norm.forward(tracer, self.hidden.data[: len(embedded)], out=hidden)
        return tracer.linear(both, self.weight, out=embedded)


@dataclass(eq=False, kw_only=True)
class MtpDecoder(Decoder):
    """Its embedding and head are the main stack's own. Its `weights` are only those that it adds."""

    join: Join

    def handles(self) -> list[object]:
        return [*super().handles(), self.join.hidden]

    def inputs(self, tracer: Tracer) -> Tensor:
        return self.join.forward(tracer, super().inputs(tracer))
