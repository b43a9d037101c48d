"""The loss of the next token, and those that a config may add to it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from specloom.errors import RequestError

IGNORED = -100  # the label of a token that has no loss
LOGITS_AT_ONCE = {"cpu": 2**19, "other": 2**26}  # few enough for a CPU's cache, and enough to keep a GPU busy


def next_token_loss(
    logits: Tensor,
    labels: Tensor | None,
    vocab_size: int | None = None,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = IGNORED,
    shift_labels: Tensor | None = None,
    **unused: Any,
) -> Tensor:
    """It takes the arguments of a transformers model's `loss_function`."""
    if shift_labels is None:
        assert labels is not None
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    if shift_labels.numel() != logits.shape[:-1].numel():
        raise RequestError(f"labels is {list(shift_labels.shape)}, but the logits are {list(logits.shape)}.")
    targets = shift_labels.flatten().to(logits.device, torch.int64)
    counted = targets != ignore_index
    targets = targets.where(counted, 0)
    if ((targets < 0) | (targets >= logits.shape[-1])).any():
        raise RequestError(f"labels must be tokens below {logits.shape[-1]:,}, or {ignore_index} for none.")
    losses = _CrossEntropy.apply(logits.flatten(0, -2), targets).where(counted, 0)
    count = counted.sum() if num_items_in_batch is None else torch.as_tensor(num_items_in_batch, device=logits.device)
    return losses.sum() / count


class _CrossEntropy(torch.autograd.Function):
    """Of each row. Nothing as large as the logits is made but their gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        ctx.save_for_backward(logits, targets)
        slices = _slices(logits)
        return torch.cat([F.cross_entropy(logits[rows].float(), targets[rows], reduction="none") for rows in slices])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        logits, targets = ctx.saved_tensors
        out = torch.empty_like(logits)
        for rows in _slices(logits):
            errors = logits[rows].softmax(-1, dtype=torch.float32)
            errors[torch.arange(len(errors)), targets[rows]] -= 1
            torch.mul(errors, grad[rows, None], out=out[rows])
        return out, None


def _slices(logits: Tensor) -> list[slice]:
    most = LOGITS_AT_ONCE.get(logits.device.type, LOGITS_AT_ONCE["other"])
    step = max(most // logits.shape[1], torch.get_num_threads())
    return [slice(first, first + step) for first in range(0, len(logits), step)]


def z_loss(logits: Tensor, mask: Tensor | None) -> Tensor:
    squares = logits.float().logsumexp(-1).square()
    return squares.mean() if mask is None else squares[mask.bool()].mean()


def balancing_loss(routers: Sequence[tuple[Tensor, int]], mask: Tensor | None) -> Tensor:
    """Switch Transformer's loss, over the tokens of all routers together. Each gives its logits and its top_k.

    It is the count of experts, times the sum over them of how often each is chosen and its mean probability.
    """
    real = torch.ones_like(routers[0][0][:, 0]) if mask is None else mask.flatten()
    real = real.to(routers[0][0].device, torch.float32)[:, None]
    by_width: dict[int, list[Tensor]] = {}
    for logits, top_k in routers:
        probabilities = logits.float().softmax(-1)
        chosen = torch.zeros_like(probabilities).scatter(1, probabilities.topk(top_k).indices, 1.0)
        means = torch.stack([(own * real).sum(0) for own in (chosen, probabilities)]) / real.sum()
        by_width.setdefault(logits.shape[1], []).append(means)
    losses = [width * torch.stack(means).mean(0).prod(0).sum() for width, means in by_width.items()]
    return torch.stack(losses).mean()
