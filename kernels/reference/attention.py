"""Rotary positions, and attention over the paged KV cache."""

from itertools import pairwise

import torch
from torch import Tensor

from specloom.kernels import ops
from specloom.kernels.batch import NONE, PAGE_SIZE

_QUERY_ROWS = 256  # at a time, which bounds the memory of the scores


def angles(op: ops.Angles) -> None:
    long = (op.batch.horizons > op.threshold)[:, None]
    positions = (op.batch.positions // op.block * op.block)[:, None]
    if op.shifts is not None:
        positions = positions + op.shifts
    angle = positions.float() * torch.where(long, op.frequencies[1], op.frequencies[0])
    scale = torch.where(long, op.scales[1], op.scales[0])
    op.out.copy_(torch.stack([angle.cos() * scale, angle.sin() * scale], dim=1))


def rotate(op: ops.Rotate) -> None:
    cos = op.angles[:, 0, None]
    sin = op.angles[:, 1, None]
    first, second = (op.x[..., 0::2], op.x[..., 1::2]) if op.interleaved else op.x.chunk(2, dim=-1)
    a = first * cos - second * sin
    b = second * cos + first * sin
    first.copy_(a)
    second.copy_(b)


def write_pages(op: ops.WritePages) -> None:
    positions = op.batch.positions.long()
    page = op.table[op.batch.sequence_of.long(), positions // PAGE_SIZE].long()
    live = page != NONE
    page = page[live]
    offset = positions[live] % PAGE_SIZE
    x = op.x[live]
    if op.scales is not None:
        scale = x.float().abs().amax(-1) / 127
        op.scales[page, :, offset] = scale = scale.masked_fill(scale == 0, 1)
        x = (x / scale[..., None]).round()
    op.pages[page, :, offset] = x.to(op.pages.dtype)


def read_pages(pages: Tensor, scales: Tensor | None, page: Tensor, positions: Tensor) -> Tensor:
    """The float32 [..., heads, width] at `positions`, each of which lies in the matching `page`."""
    place = (page.long(), slice(None), positions % PAGE_SIZE * pages.shape[2] // PAGE_SIZE)
    entries = pages[place].float()
    return entries if scales is None else entries * scales[place][..., None]


def expand_pages(op: ops.ExpandPages) -> None:
    length = int(op.batch.positions[int(op.batch.starts[1]) - 1]) + 1
    positions = torch.arange(length, device=op.pages.device)
    page = positions // PAGE_SIZE
    offset = positions % PAGE_SIZE
    entries = read_pages(op.pages, op.scales, op.table[0, page], positions)[:, 0]
    latent = entries[:, : op.k.rows]
    shared = entries[:, op.k.rows :]
    for head in range(op.keys.shape[1]):
        k = op.k.matrix(op.first_head + head).float()
        v = op.v.matrix(op.first_head + head).float()
        op.keys[page, head, offset] = torch.cat([latent @ k, shared], dim=1).to(op.keys.dtype)
        op.values[page, head, offset] = (latent @ v.T).to(op.values.dtype)


def attend(op: ops.Attend) -> None:
    for table, (start, end) in zip(op.table, pairwise(op.batch.starts.tolist()), strict=True):
        for first in range(start, end, _QUERY_ROWS):
            rows = slice(first, min(end, first + _QUERY_ROWS))
            op.out[rows] = _attend_rows(op, table, rows)


def visible_keys(op: ops.Attend, positions: Tensor, horizons: Tensor, spans: Tensor | None) -> tuple[Tensor, Tensor]:
    """The position of the first key that each row sees, and that of the last."""
    first = torch.zeros_like(positions) if op.window is None else (positions - op.window + 1).clamp(min=0)
    last = positions
    if op.chunk is not None:
        first = first.maximum(positions // op.chunk * op.chunk)
    if op.both_ways:
        reach = horizons if op.window is None else horizons.minimum(positions + op.window)
        last = last.maximum(reach - 1)
    if spans is not None:
        first = first.maximum(spans[..., 0])
        last = last.maximum(spans[..., 1])
    return first, last


def _attend_rows(op: ops.Attend, table: Tensor, rows: slice) -> Tensor:
    q = op.q[rows].float()
    positions = op.batch.positions[rows].long()
    spans = None if op.spans is None else op.spans[rows]
    first, last = visible_keys(op, positions, op.batch.horizons[rows], spans)
    seen = torch.arange(int(first[0]), int(last[-1]) + 1, device=q.device)
    page = table[seen // PAGE_SIZE]
    keys = read_pages(op.keys, op.key_scales, page, seen)
    values = read_pages(op.values, op.value_scales, page, seen)

    grouped = q.unflatten(1, (keys.shape[1], -1))
    scores = op.scale * torch.einsum("qgrd,kgd->grqk", grouped, keys).flatten(0, 1)  # [heads, q, k]
    if op.soft_cap is not None:
        scores = op.soft_cap * torch.tanh(scores / op.soft_cap)
    behind = positions[:, None] - seen
    if op.slopes is not None and isinstance(op, ops.AttendRounded):
        scores = scores + op.slope_scale * (op.slopes.bfloat16()[:, None, None] * seen).float()
    elif op.slopes is not None:
        scores = scores - op.slopes[:, None, None] * behind
    if op.distance_bias is not None:
        extent = op.distance_bias.shape[2]
        entries = behind + op.bias_ahead
        inside = entries.clamp(0, extent - 1)
        biases = op.distance_bias[rows].transpose(0, 1).gather(2, inside.expand_as(scores))
        scores = scores + biases.where(entries == inside, 0)
    visible = (first[:, None] <= seen) & (seen <= last[:, None])
    if op.chosen is not None:
        picked = among(op.chosen[rows], seen // op.block)
        visible = visible & picked.repeat_interleave(len(scores) // len(picked), dim=0)
    scores = scores.masked_fill(~visible, -torch.inf)
    if op.sinks is not None:
        scores = torch.cat([scores, op.sinks[:, None, None].expand(-1, len(q), 1)], dim=-1)
    if op.row_sinks is not None:
        scores = torch.cat([scores, op.row_sinks[rows].T[..., None].float()], dim=-1)
    probabilities = scores.softmax(-1)[..., : len(seen)].unflatten(0, (keys.shape[1], -1))
    return torch.einsum("grqk,kgd->qgrd", probabilities, values).flatten(1, 2).to(op.out.dtype)


def among(chosen: Tensor, blocks: Tensor) -> Tensor:
    """[groups, rows, keys]: whether the block of each key is among the `chosen`."""
    flags = chosen.new_zeros(*chosen.shape[:2], int(blocks[-1]) + 2, dtype=torch.bool)  # NONE marks the first
    return flags.scatter(2, chosen.long() - NONE, True)[..., blocks - NONE].transpose(0, 1)


FUNCTIONS: ops.Table[None] = {
    ops.Angles: angles,
    ops.Attend: attend,
    ops.AttendRounded: attend,
    ops.ExpandPages: expand_pages,
    ops.Rotate: rotate,
    ops.WritePages: write_pages,
}
