"""The fields of these operations that cannot be random in a self-check's `Sample`."""

from typing import Any

import torch
from torch import Tensor

from specloom.kernels import ops
from specloom.kernels.batch import PAGE_SIZE
from specloom.kernels.reference.sparse import top_blocks

CHOSEN = 9  # blocks at most, which a sample's short sequences outgrow


def of_scores(op: ops.ScorePages, sample: Any) -> dict[str, Any]:
    out = _scores(sample, op.out.shape[1], op.block)
    sample.results.append(out)
    return {"sequence_of": sample.batch.sequence_of, "positions": sample.batch.positions, "out": out}


def of_top_blocks(op: ops.TopBlocks, sample: Any) -> dict[str, Any]:
    scores = _scores(sample, op.out.shape[1], op.block)
    count = min(op.count, CHOSEN)
    out = sample.random(torch.int32, *scores.shape[:2], count + op.tail)
    sample.results.append(out)
    local = min(op.local, count)
    return {"positions": sample.batch.positions, "scores": scores, "out": out, "count": count, "local": local}


def of_attention(op: ops.Attend, sample: Any) -> dict[str, Any]:
    if op.chosen is None:
        return {}
    scores = _scores(sample, op.chosen.shape[1], op.block)
    chosen = sample.random(torch.int32, *scores.shape[:2], CHOSEN)
    top_blocks(ops.TopBlocks(sample.batch.positions, scores, chosen, CHOSEN, op.block))
    return {"chosen": chosen}


def _scores(sample: Any, groups: int, block: int) -> Tensor:
    shape = sample.batch.shape
    scores: Tensor = sample.random(torch.float32, shape.tokens, groups, shape.table_width * PAGE_SIZE // block + 1)
    return scores
