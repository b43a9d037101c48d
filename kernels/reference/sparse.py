"""Choosing the keys that a query sees."""

from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from specloom.kernels import ops
from specloom.kernels.batch import NONE, PAGE_SIZE
from specloom.kernels.reference.attention import read_pages


def pool_pages(op: ops.PoolPages) -> None:
    own = op.batch.positions.long()[:, None]
    positions = own - own % op.block + torch.arange(op.block, device=own.device)  # [T, block]
    hidden = positions > own
    positions = positions.minimum(own)
    page = op.table[op.batch.sequence_of.long()[:, None], positions // PAGE_SIZE]
    entries = read_pages(op.pages, op.scales, page, positions)  # [T, block, heads, width]
    keys = entries[:, :, 0]
    gates = torch.zeros_like(keys) if op.bias is None else entries[:, :, 1] + op.bias.T
    weights = gates.masked_fill(hidden[..., None], -torch.inf).softmax(1)
    op.out.copy_((weights * keys).sum(1))


def score_pages(op: ops.ScorePages) -> None:
    first = 0
    for sequence, run in groupby(op.sequence_of.tolist()):
        rows = slice(first, first + len(list(run)))
        scores = _block_scores(op, op.table[sequence], rows)
        out = op.out[rows, :, : scores.shape[2]]
        blocks = torch.arange(scores.shape[2], device=out.device)
        out.copy_(torch.where(blocks < _candidates(op)[rows], scores, out))
        first = rows.stop


def _block_scores(op: ops.ScorePages, table: Tensor, rows: slice) -> Tensor:
    own = op.positions[rows]
    positions = torch.arange(int(own.max()) + 1, device=own.device)
    if op.pooled:
        positions = positions[op.block - 1 :: op.block]
    keys = read_pages(op.keys, op.key_scales, table[positions // PAGE_SIZE], positions)[:, 0]
    q = op.q[rows].float()
    weights = torch.ones_like(q[..., 0]) if op.weights is None else op.weights[rows].float()
    groups = op.out.shape[1]
    size = q.shape[1] // groups
    scores = q.new_zeros(len(q), groups, len(keys))
    for head in range(size):  # one of each group at a time, which bounds the memory
        products = q[:, head::size] @ keys.T
        scores = scores + weights[:, head::size, None] * (products.relu() if op.rectified else products)
    if op.pooled:
        return scores
    scores = scores.masked_fill(positions > own[:, None, None], -torch.inf)
    return F.pad(scores, (0, -len(keys) % op.block), value=-torch.inf).unflatten(2, (-1, op.block)).amax(3)


def ranked(op: ops.TopBlocks) -> Tensor:
    """The scores that decide: infinite for a local block, and minus infinity for one that is no candidate."""
    candidates = _candidates(op)
    blocks = torch.arange(int(candidates.max()), device=op.scores.device)
    scores = op.scores[..., : len(blocks)].nan_to_num()
    return scores.masked_fill(blocks >= candidates - op.local, torch.inf).masked_fill(blocks >= candidates, -torch.inf)


def _candidates(op: ops.ScorePages | ops.TopBlocks) -> Tensor:
    """How many each row has, as [R, 1, 1]."""
    own = op.positions[:, None, None]
    return (own + 1) // op.block if op.pooled else own // op.block + 1


def top_blocks(op: ops.TopBlocks) -> None:
    best = ranked(op).sort(descending=True, stable=True).indices[..., : op.count].sort().values
    candidates = _candidates(op)
    chosen = F.pad(best.masked_fill(best >= candidates, NONE), (0, op.out.shape[2] - best.shape[2]), value=NONE)
    if op.tail:
        unfinished = (op.positions[:, None, None] + 1) % op.block != 0
        free = torch.arange(op.count + 1, device=chosen.device) == candidates.clamp(max=op.count)
        chosen = torch.where(unfinished & free, candidates, chosen)
    op.out.copy_(chosen)


FUNCTIONS: ops.Table[None] = {
    ops.PoolPages: pool_pages,
    ops.ScorePages: score_pages,
    ops.TopBlocks: top_blocks,
}
