"""Choosing the keys that a query sees, attention over those, and forming keys from latent vectors."""

from specloom.kernels import ops
from specloom.kernels.triton import attention
from specloom.kernels.triton.calls import Kernel
from specloom.kernels.triton.sparse import expansion, pooling, sampling, scoring, top_blocks

KERNELS: dict[type[ops.Op], Kernel] = {
    ops.Attend: Kernel(attention.attend, per_token=("chosen",), sample=sampling.of_attention),
    ops.ExpandPages: Kernel(expansion.plan, expansion.declines),
    ops.PoolPages: Kernel(pooling.plan, pooling.declines),
    ops.ScorePages: Kernel(
        scoring.plan, scoring.declines, per_token=("sequence_of", "positions"), sample=sampling.of_scores
    ),
    ops.TopBlocks: Kernel(top_blocks.plan, per_token=("positions", "scores"), sample=sampling.of_top_blocks),
}
