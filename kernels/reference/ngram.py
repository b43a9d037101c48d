"""Hashed n-gram embeddings."""

import torch
from torch import Tensor

from specloom.kernels import ops
from specloom.kernels.reference.recurrent import carry


def hash_ngrams(op: ops.HashNgrams) -> None:
    low, high = op.multipliers.long().unbind(1)
    multipliers = (high << 32) | (low & 0xFFFFFFFF)
    past = len(op.sizes)

    def advance(rows: slice, state: Tensor) -> Tensor:
        ids = torch.cat([state.long() + op.boundary, op.ids[rows].long()])
        hashes = ids[past:] * multipliers[0]
        earlier = ids[past - 1 : -1]
        for back in range(1, past + 1):
            earlier = ids[past - back : -back].where(earlier != op.boundary, op.boundary)
            hashes = hashes ^ (earlier * multipliers[back])
            op.rows[rows, back - 1] = hashes[:, None] % op.sizes[back - 1] + op.offsets[back - 1]
        return (ids[-past:] - op.boundary).float()

    carry(op.batch, op.state, advance)


def match_gate(op: ops.MatchGate) -> None:
    match = (op.q.float() * op.k.float()).sum(-1, keepdim=True) * op.q.shape[-1] ** -0.5
    root = match.sign() * match.abs().clamp(min=op.floor).sqrt()
    op.out.copy_(root.sigmoid() * op.v.float()[:, None])


FUNCTIONS: ops.Table[None] = {ops.HashNgrams: hash_ngrams, ops.MatchGate: match_gate}
