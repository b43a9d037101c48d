"""Attention over keys that each stand for several tokens."""

from itertools import pairwise

import torch
from torch import Tensor

from specloom.kernels import ops
from specloom.kernels.batch import NONE, PAGE_SIZE

_QUERY_ROWS = 256  # at a time, which bounds the memory of the scores


def _place(pages: Tensor, positions: Tensor) -> Tensor:
    return positions % PAGE_SIZE * pages.shape[2] // PAGE_SIZE


def _read(pages: Tensor, scales: Tensor | None, page: Tensor, positions: Tensor) -> Tensor:
    """[*positions.shape, heads, width], in float32."""
    place = _place(pages, positions)
    values = pages[page.long(), :, place].float()
    return values if scales is None else values * scales[page.long(), :, place, None]


def compress(op: ops.Compress) -> None:
    block, series, _ = op.bias.shape
    (rows,) = torch.where((op.batch.positions + 1) % block == 0)
    sequences = op.batch.sequence_of[rows, None].long()
    span = torch.arange(series * block, device=rows.device)
    positions = op.batch.positions[rows, None] + 1 - len(span) + span  # [blocks, span]
    exists = positions >= 0
    positions = positions.clamp(min=0)
    tokens = _read(op.pages, op.scales, op.table[sequences, positions // PAGE_SIZE], positions)
    values = tokens[:, span, span // block]
    gates = tokens[:, span, series + span // block] + op.bias[span % block, span // block]
    weights = gates.masked_fill(~exists[..., None], -torch.inf).softmax(1)
    op.out.zero_()
    op.out[rows] = (weights * values).sum(1).to(op.out.dtype)


def write_blocks(op: ops.WriteBlocks) -> None:
    positions = op.batch.positions.long()
    page = op.table[op.batch.sequence_of.long(), positions // PAGE_SIZE].long()
    live = (page != NONE) & ((positions + 1) % op.block == 0)
    page = page[live]
    place = _place(op.pages, positions[live])
    x = op.x[live]
    if op.scales is not None:
        scale = x.float().abs().amax(-1) / 127
        scale = scale.masked_fill(scale == 0, 1)
        op.scales[page, 0, place] = scale
        x = (x / scale[:, None]).round()
    op.pages[page, 0, place] = x.to(op.pages.dtype)


def attend_compressed(op: ops.AttendCompressed) -> None:
    for sequence, (start, end) in enumerate(pairwise(op.batch.starts.tolist())):
        for first in range(start, end, _QUERY_ROWS):
            rows = slice(first, min(end, first + _QUERY_ROWS))
            op.out[rows] = _attend_rows(op, sequence, rows).to(op.out.dtype)


def _attend_rows(op: ops.AttendCompressed, sequence: int, rows: slice) -> Tensor:
    q = op.q[rows].float()
    positions = op.batch.positions[rows, None].long()
    end = int(positions[-1]) + 1
    recent = torch.arange(max(0, int(positions[0]) - op.window + 1), end, device=q.device)
    sees_recent = (recent <= positions) & (recent > positions - op.window)
    numbers = torch.arange(end // op.block, device=q.device)
    ends = (numbers + 1) * op.block - 1
    sees_block = ends <= positions
    if op.chosen is not None:
        sees_block &= torch.stack([torch.isin(numbers, chosen) for chosen in op.chosen[rows]])

    tokens = _read(op.keys, op.key_scales, op.table[sequence, recent // PAGE_SIZE], recent)
    blocks = _read(op.pages, op.scales, op.block_table[sequence, ends // PAGE_SIZE], ends)
    keys = torch.cat([tokens, blocks])[:, 0]
    visible = torch.cat([sees_recent, sees_block], dim=1)
    scores = (op.scale * q @ keys.T).masked_fill(~visible[:, None], -torch.inf)  # [rows, heads, keys]
    if op.sinks is not None:
        scores = torch.cat([scores, op.sinks[:, None].expand(len(q), -1, 1)], dim=-1)
    return scores.softmax(-1)[..., : len(keys)] @ keys


FUNCTIONS: ops.Table[None] = {
    ops.AttendCompressed: attend_compressed,
    ops.Compress: compress,
    ops.WriteBlocks: write_blocks,
}
