"""Attention over whole sequences, by torch's fused kernel wherever that can express it."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from specloom.errors import ConfigError
from specloom.kernels import ops
from specloom.kernels.reference.attention import among, visible_keys
from specloom.training.autograd.frame import Frame
from specloom.training.autograd.references import run_reference


def rotate(op: ops.Rotate, frame: Frame) -> None:
    cos, sin = frame.read(op.angles)[:, :, None].unbind(1)
    frame.write(op.x, _Rotate.apply(frame.read(op.x), cos, sin, op.interleaved))


class _Rotate(torch.autograd.Function):
    """Its gradient is the rotation the other way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.interleaved = interleaved
        out = torch.empty(x.shape, dtype=torch.result_type(x, cos), device=x.device)
        (a, b), (first, second) = (
            (own[..., 0::2], own[..., 1::2]) if interleaved else own.chunk(2, dim=-1) for own in (x, out)
        )
        torch.mul(a, cos, out=first).addcmul_(b, sin, value=-1)
        torch.mul(b, cos, out=second).addcmul_(a, sin)
        return out.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin = ctx.saved_tensors
        return _Rotate.apply(grad, cos, -sin, ctx.interleaved), None, None, None


def write_pages(op: ops.WritePages | ops.WriteBlocks, frame: Frame) -> None:
    frame.store(op.pages, frame.read(op.x))


def expand_pages(op: ops.ExpandPages, frame: Frame) -> None:
    entries = frame.stored(op.pages)
    latent, shared = entries.split([op.k.rows, entries.shape[2] - op.k.rows], dim=2)
    projected = frame.weights.project(frame.batched(latent[:, 0]), op.k, op.v)
    keys, values = (part.reshape(len(entries), op.k.count, -1) for part in projected)
    frame.store(op.keys, torch.cat([keys, shared.to(keys.dtype).expand(-1, op.k.count, -1)], dim=2))
    frame.store(op.values, values)


def attend(op: ops.Attend, frame: Frame) -> None:
    if op.bias_ahead:
        raise ConfigError("training with a learned bias for the keys ahead of a query is not implemented.")
    q = frame.read(op.q)
    seen = None
    if op.both_ways or op.spans is not None:
        batch = frame.sequences.batch
        seen = torch.stack(visible_keys(op, batch.positions, batch.horizons, frame.optional(op.spans)), dim=1)
    values = frame.stored(op.values)
    if values.shape[2] != op.out.shape[2]:
        values = values[..., : op.out.shape[2]]
    sinks = frame.optional(op.row_sinks) if op.sinks is None else frame.read(op.sinks).expand(len(q), -1)
    function = partial(_attend, op, frame.optional(op.slopes), frame.score_dropout)
    further = (frame.optional(op.chosen), frame.optional(op.distance_bias), sinks, seen)
    frame.write(op.out, frame.sequences.each(function, q, frame.stored(op.keys), values, *further))


def attend_compressed(op: ops.AttendCompressed, frame: Frame) -> None:
    if frame.score_dropout:
        raise ConfigError("a dropout on the scores of compressed keys is not implemented. Set attention_dropout to 0.")
    run_reference(op, frame)


def _attend(
    op: ops.Attend,
    slopes: Tensor | None,
    dropout: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    chosen: Tensor | None,
    distance_bias: Tensor | None,
    sinks: Tensor | None,
    seen: Tensor | None,
) -> Tensor:
    """`seen` has each query's first and last key, where it may see later ones."""
    q, k, v = (x.transpose(1, 2).to(v.dtype) for x in (q, k, v))  # [sequences, heads, length, width]
    is_causal = min(op.window or q.shape[2], op.chunk or q.shape[2]) >= q.shape[2]
    is_causal = is_causal and chosen is None and slopes is None and distance_bias is None and seen is None
    if op.soft_cap is not None or sinks is not None:
        out = _unfused(op, q, k, v, _bias(op, q, slopes, chosen, distance_bias, seen), sinks, dropout)
        return out.transpose(1, 2)
    bias = None if is_causal else _bias(op, q, slopes, chosen, distance_bias, seen).to(q.dtype)
    width = max(k.shape[3], v.shape[3])  # the fused kernels take one width
    value_width = v.shape[3]
    q, k, v = (x if x.shape[3] == width else F.pad(x, (0, width - x.shape[3])) for x in (q, k, v))
    out = F.scaled_dot_product_attention(
        q, k, v, bias, dropout_p=dropout, is_causal=is_causal, scale=op.scale, enable_gqa=q.shape[1] != k.shape[1]
    )
    return (out if width == value_width else out[..., :value_width]).transpose(1, 2)


def _unfused(
    op: ops.Attend, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, sinks: Tensor | None, dropout: float
) -> Tensor:
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = (q * op.scale @ k.mT).float()
    if op.soft_cap is not None:
        scores = op.soft_cap * torch.tanh(scores / op.soft_cap)
    scores = scores + bias
    if sinks is not None:
        scores = torch.cat([scores, sinks.mT[..., None].float()], dim=-1)
    return F.dropout(scores.softmax(-1)[..., : k.shape[2]], dropout).to(v.dtype) @ v


def _bias(
    op: ops.Attend,
    q: Tensor,
    slopes: Tensor | None,
    chosen: Tensor | None,
    distance_bias: Tensor | None,
    seen: Tensor | None,
) -> Tensor:
    """What is added to the scores. It is minus infinity for a key that is not seen."""
    count, heads, length, _ = q.shape
    positions = torch.arange(length, device=q.device)
    behind = positions[:, None] - positions
    visible = ((behind >= 0) & (behind < (op.window or length)))[None, None]
    if op.chunk is not None:
        visible = visible & (positions[:, None] // op.chunk == positions // op.chunk)
    if seen is not None:
        visible = (seen[:, None, :, :1] <= positions) & (positions <= seen[:, None, :, 1:])
    if chosen is not None:
        picked = torch.stack([among(own, positions // op.block) for own in chosen])
        visible = visible & (picked if picked.shape[1] == 1 else picked.repeat_interleave(heads // picked.shape[1], 1))
    bias = torch.zeros((), dtype=torch.float32, device=q.device)
    if slopes is not None and isinstance(op, ops.AttendRounded):
        bias = op.slope_scale * (slopes.bfloat16()[:, None, None] * positions).float()
    elif slopes is not None:
        bias = -slopes[:, None, None] * behind
    if distance_bias is not None:
        extent = distance_bias.shape[3]
        distances = behind.clamp(0, extent - 1).expand(count, heads, -1, -1)
        bias = bias + distance_bias.transpose(1, 2).gather(3, distances).where(behind < extent, 0)
    return torch.where(visible, bias, -torch.inf)


FORMS: ops.Table[None] = {
    ops.Attend: attend,
    ops.AttendCompressed: attend_compressed,
    ops.AttendRounded: attend,
    ops.ExpandPages: expand_pages,
    ops.Rotate: rotate,
    ops.WriteBlocks: write_pages,
    ops.WritePages: write_pages,
}
