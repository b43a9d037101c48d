"""From the tensors that a transformers processor returns to the patches of each image."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from specloom.blocks.vision.grid import Grid, Patches
from specloom.blocks.vision.patches import PatchOptions
from specloom.errors import RequestError

# All that processors return for images. The token types follow from the ids, and are not read.
IMAGE_INPUTS = ("pixel_values", "pixel_attention_mask", "image_sizes", "image_grid_thw", "image_position_ids")
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")

Inputs = Mapping[str, Any]


def patches_of(inputs: Inputs, options: PatchOptions) -> list[Patches]:
    """In the order of their tokens."""
    return list(_FORMS[options.pixels](inputs, options))


def _images(inputs: Inputs, options: PatchOptions) -> Iterator[Patches]:
    for image in _tensor(inputs, "pixel_values", "images", "channels", "height", "width"):
        yield _cut(image, options.size)


def _pieces(inputs: Inputs, options: PatchOptions) -> Iterator[Patches]:
    """A prompt that has fewer pieces than another is padded with pieces of zeros."""
    pieces = _tensor(inputs, "pixel_values", "prompts", "pieces", "channels", "height", "width").flatten(0, 1)
    real = pieces.flatten(1).any(1)
    if inputs.get("pixel_attention_mask") is not None:
        mask = _tensor(inputs, "pixel_attention_mask", "prompts", "pieces", "height", "width").flatten(0, 1)
        if len(mask) != len(pieces) or not mask[real].all():
            raise RequestError("pixel_attention_mask may hide only whole pieces, as it does when all have one size.")
    for index in real.nonzero()[:, 0].tolist():
        yield _cut(pieces[index], options.size)


def _sized_images(inputs: Inputs, options: PatchOptions) -> Iterator[Patches]:
    images = _tensor(inputs, "pixel_values", "images", "channels", "height", "width")
    sizes = _tensor(inputs, "image_sizes", "images", "2")
    if sizes.shape != (len(images), 2) or (sizes < 0).any() or (sizes > torch.tensor(images.shape[2:])).any():
        raise RequestError("image_sizes must have a height and a width within pixel_values for each image.")
    for image, (height, width) in zip(images, sizes.long().tolist(), strict=True):
        yield _cut(image[:, :height, :width], options.size)


def _cells(inputs: Inputs, options: PatchOptions) -> Iterator[Patches]:
    values = _tensor(inputs, "pixel_values", "patches", "values")
    grids = _tensor(inputs, "image_grid_thw", "images", "3").long()
    fits = grids.shape[1] == 3 and (grids[:, 0] == 1).all() and (grids > 0).all()
    if not (
        fits and sum(h * w for _, h, w in grids.tolist()) == len(values) and not (grids[:, 1:] % options.merge).any()
    ):
        raise RequestError("image_grid_thw must have 1 frame and whole cells for each image, and fit pixel_values.")
    for own, (_, height, width) in zip(values.split(grids.prod(1).tolist()), grids.tolist(), strict=True):
        yield Patches(own[Grid(height, width, options.merge, None).order.argsort()].float(), height, width)


def _placed_patches(inputs: Inputs, options: PatchOptions) -> Iterator[Patches]:
    values = _tensor(inputs, "pixel_values", "images", "patches", "values")
    places = _tensor(inputs, "image_position_ids", "images", "patches", "2").long()
    if places.shape != (*values.shape[:2], 2):
        raise RequestError("image_position_ids must have a column and a row for each patch of pixel_values.")
    for own, where in zip(values, places, strict=True):
        real = (where >= 0).all(1)
        width, height = (where.amax(0) + 1).tolist()
        numbers, order = (where[real, 1] * width + where[real, 0]).sort()
        if len(numbers) != height * width or not torch.equal(numbers, torch.arange(len(numbers))):
            raise RequestError("image_position_ids must name each patch of a rectangle once, and -1 for padding.")
        yield Patches(own[real][order].float(), height, width)


def _cut(image: Tensor, size: int) -> Patches:
    """From [channels, height, width]. Pixels past the last whole patch are dropped, as a convolution drops them."""
    channels = len(image)
    height, width = (side // size for side in image.shape[1:])
    squares = image[:, : height * size, : width * size].reshape(channels, height, size, width, size)
    values = squares.permute(1, 3, 0, 2, 4).reshape(height * width, channels * size * size)
    return Patches(values.to(torch.float32, copy=True), height, width)


def _tensor(inputs: Inputs, name: str, *axes: str) -> Tensor:
    needed = f"{name} must be [{', '.join(axes)}], as the model's processor returns it"
    try:
        tensor = torch.as_tensor(inputs.get(name)).detach().cpu()
    except (TypeError, ValueError, RuntimeError):
        raise RequestError(f"{needed}.") from None
    if tensor.dim() != len(axes) or not tensor.numel():
        raise RequestError(f"{needed}, not {list(tensor.shape)}.")
    return tensor


_FORMS: dict[str, Callable[[Inputs, PatchOptions], Iterator[Patches]]] = {
    "images": _images,
    "pieces": _pieces,
    "sized_images": _sized_images,
    "cells": _cells,
    "placed_patches": _placed_patches,
}
