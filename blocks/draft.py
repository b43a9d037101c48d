"""A draft stack: a few layers that predict the token after the next, for the main stack to verify."""

from dataclasses import dataclass

import torch
from torch import Tensor

from specloom.blocks.decoder import Decoder
from specloom.blocks.parameters import Axis
from specloom.blocks.site import Site, whole
from specloom.kernels.layouts import Array
from specloom.kernels.step import Step


class Join:
    """join(concat(token_norm(the next token's vector), hidden_norm(the main stack's output)))."""

    def __init__(self, site: Site) -> None:
        self.token_norm = site.norm("token_norm", whole(site.hidden))
        self.hidden_norm = site.norm("hidden_norm", whole(site.hidden))
        self.weight = site.matrix({"join": site.hidden}, Axis("hidden_size", 2, site.hidden.size))
        self.hidden = Array((site.hidden.size,))  # a row for each of the batch's, written before each step

    def allocate(self, tokens: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        # A runner may pad a batch to as much as twice its rows.
        self.hidden.data = torch.zeros(2 * tokens, *self.hidden.shape, dtype=dtype, device=device)
        return self.hidden.data

    def forward(self, step: Step, embedded: Tensor) -> Tensor:
        both = step.new(len(embedded), self.weight.columns)
        token, hidden = both.chunk(2, dim=1)
        self.token_norm.forward(step, embedded, out=token)
        self.hidden_norm.forward(step, self.hidden.data[: len(embedded)], out=hidden)
        return step.linear(both, self.weight, out=embedded)


@dataclass(eq=False, kw_only=True)
class DraftDecoder(Decoder):
    """Its embedding and head are the main stack's own. Its inventory holds only what it adds."""

    join: Join

    def inputs(self, step: Step) -> Tensor:
        return self.join.forward(step, super().inputs(step))
