"""Between padded rectangles, as transformers takes and returns them, and ragged sequences."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from specloom.errors import RequestError

MAX_RANGE = 2**24


@dataclass(frozen=True)
class Output:
    """Each tensor is [batch, length, width], with zeros at padding. An encoder's logits have a width of 0."""

    logits: Tensor
    hidden_states: tuple[Tensor, ...] | None = None
    taps: tuple[Tensor, ...] | None = None
    last_hidden_state: Tensor | None = None  # of an encoder


def unpad(input_ids: Any, attention_mask: Any) -> tuple[list[list[int]], Tensor]:
    """The real tokens of each row, and the mask that picks them."""
    ids = _rectangle(input_ids, "input_ids")
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise RequestError(f"input_ids must be whole numbers, not {ids.dtype}.")
    mask = torch.ones_like(ids) if attention_mask is None else _rectangle(attention_mask, "attention_mask")
    if mask.shape != ids.shape:
        raise RequestError(f"attention_mask is {list(mask.shape)}, but input_ids is {list(ids.shape)}.")
    if not ((mask == 0) | (mask == 1)).all():
        raise RequestError("attention_mask must hold only 0 and 1.")
    mask = mask.bool()
    runs = mask[:, 0].long() + (mask[:, 1:] & ~mask[:, :-1]).sum(1)
    for row, count in enumerate(runs.tolist()):
        if count != 1:
            fault = "has a gap. Padding goes on the left or the right" if count else "is all 0: an empty prompt"
            raise RequestError(f"row {row} of attention_mask {fault}.")
    return [row[keep].tolist() for row, keep in zip(ids, mask, strict=True)], mask


def token_types(given: Any, mask: Tensor, count: int) -> list[Tensor]:
    """Those of each row's real tokens."""
    types = _rectangle(given, "token_type_ids")
    if types.shape != mask.shape or types.is_floating_point() or not 0 <= types.min() <= types.max() < count:
        raise RequestError(f"token_type_ids must have a whole number from 0 to {count - 1} for each of input_ids.")
    return [row[keep] for row, keep in zip(types, mask, strict=True)]


def pad(rows: Sequence[Tensor], mask: Tensor) -> Tensor:
    if mask.all():
        return rows[0][None] if len(rows) == 1 else torch.stack(list(rows))
    padded = rows[0].new_zeros(*mask.shape, rows[0].shape[1])
    for target, keep, values in zip(padded, mask, rows, strict=True):
        target[keep] = values
    return padded


def _rectangle(values: Any, name: str) -> Tensor:
    # A range can stand for more numbers than there is time to look at.
    rows = values if isinstance(values, list | tuple) else [values]
    if any(isinstance(row, range) and row[MAX_RANGE:] for row in rows):
        raise RequestError(f"{name} holds a range of over {MAX_RANGE:,} numbers, which no context has room for.")
    try:
        tensor = torch.as_tensor(values, device="cpu")
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise RequestError(f"{name} must be [batch, length] whole numbers. Pad rows to one length.") from None
    if tensor.numel() == 0:
        raise RequestError(f"{name} is empty.")
    if tensor.dim() != 2:
        raise RequestError(f"{name} must be [batch, length], not {list(tensor.shape)}.")
    return tensor
