"""A stored choice of experts for each token of the vocabulary."""

import torch
from torch import Tensor

from specloom.blocks.core.builder import Builder
from specloom.blocks.core.integers import Integers
from specloom.blocks.core.parameters import Axis
from specloom.errors import CheckpointError, SpecError
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer


class TokenTable:
    """Until a checkpoint's table is read, the tokens take the experts in turn."""

    def __init__(self, vocabulary: int, top_k: int, experts: int, builder: Builder) -> None:
        self.place = builder.place
        self.experts = experts
        axis = Axis("vocabulary", vocabulary, top_k, ("router.table_rows", "router.top_k"))
        key = (builder.place, "token_experts")
        self.table = builder.constant(key, lambda: torch.arange(axis.size, device="cpu").view(-1, top_k) % experts)
        parameter = Integers(builder.place, "token_experts", "weight", axis, None, None, self._write, trained=False)
        parameter.handle = self.table
        builder.weights.parameters.append(parameter)

    def _write(self, index: int, first: int, stored: Tensor) -> None:
        bad = stored[(stored < 0) | (stored >= self.experts)]
        if len(bad):
            raise CheckpointError(
                f"the token_experts of layer {self.place.layer} name expert {int(bad[0])}, but the config gives "
                f"{self.experts} experts. Check that config.json belongs to these weights."
            )
        # Experts are summed in order of id, so that streaming them in passes gives the same bits.
        rows = stored.reshape(-1, self.table.shape[1]).sort().values
        self.table.data.view(-1)[first : first + len(stored)] = rows.flatten()

    def forward(self, tracer: Tracer) -> Tensor:
        """The ids of each row's experts, [tokens, top_k]."""
        batch = tracer.batch
        rows, top_k = self.table.shape
        if rows < batch.bounds.vocabulary:
            raise SpecError(f"{self.place}: router.table_rows is {rows}, for {batch.bounds.vocabulary} tokens.")
        ids = tracer.new(len(batch.tokens), top_k, dtype=torch.int32)
        tracer.run(ops.Formula("TokenExperts", _look_up, (self.table.data, batch.tokens), ids))
        return ids


def _look_up(table: Tensor, tokens: Tensor) -> Tensor:
    return table[tokens]
