"""Drawing a tower's config, and a prompt with images as a processor would prepare it."""

import math
import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from specloom.blocks.vision.patches import PatchOptions
from specloom.errors import ConfigError
from specloom.parity.configs.cases import Case
from specloom.parity.configs.rope_draws import Pick
from specloom.parity.configs.space import REPAIRS, Space, Unusable
from specloom.registry.language.editing import as_tree
from specloom.registry.language.tree import locate, plain
from specloom.registry.towers import TowerBlueprint, TowerScope, build_tower, tower_spec

_CELLS = (2, 1, 3, 5, 4)  # along a side
_LONGEST = 150  # tokens: within the shortest context that is drawn
_PADDING = 2  # cells that a processor's padding holds

Size = tuple[int, int]  # in patches


def takes_images(space: Space) -> bool:
    """Whether both the spec and the reference have a tower."""
    if not space.spec.vision or space.ranks > 1:
        return False
    return tower_spec(space.spec).schema.config.section in space.fields.towers


def tower_of(space: Space, config: Mapping[str, Any]) -> TowerBlueprint:
    return build_tower(tower_spec(space.spec), config, space.blueprint(config))


def draw_case(space: Space, pick: Pick, backends: Sequence[str], seed: int, redrawn: Counter[str]) -> Case:
    """A float32 case of the text model, with a tower and images drawn for it."""
    case, _ = space.draw_with_choices(pick, backends, seed, redrawn)
    for _ in range(REPAIRS):
        config = _with_tower(space, case.config, pick)
        try:
            blueprint = tower_of(space, config)
        except ConfigError as error:
            refusal = Unusable("the spec cannot build its tower", str(error))
            redrawn[refusal.reason] += 1
            continue
        images = _sizes(blueprint, pick)
        changes = {"dtype": "float32", "served": False, "lengths": (pick((9, 5, 23)),)}
        return case.changed(config=config, images=images, batch_tokens=pick((512, 7, 16, 29)), **changes)
    raise refusal


def prompt_of(case: Case, blueprint: TowerBlueprint, vocabulary: int) -> tuple[list[int], dict[str, Tensor]]:
    """The token ids, and the other inputs but the token types."""
    draw = random.Random(case.seed)
    options = blueprint.tower.patches.options
    token = blueprint.prompt.token
    words = [word for word in range(vocabulary) if word != token]
    sizes = [(height * options.merge, width * options.merge) for height, width in case.images]
    length = max(case.lengths[0], len(sizes))
    ids = draw.choices(words, k=length)
    for place, size in zip(sorted(draw.sample(range(length + 1), len(sizes)), reverse=True), sizes[::-1], strict=True):
        run = [token] * blueprint.tower.tokens(*size)
        if not blueprint.prompt.rotary_axes and len(run) > 1 and draw.random() < 0.3:  # as a row's end is marked
            run.insert(draw.randrange(1, len(run)), draw.choice(words))
        ids[place:place] = run
    generator = torch.Generator().manual_seed(case.seed)
    image_size = blueprint.scope.values.get("image_size")
    spare = image_size % options.size if type(image_size) is int else 0  # pixels past the last patch
    inputs = _FORMS[options.pixels](options, sizes, spare, lambda *shape: torch.randn(shape, generator=generator))
    return ids, inputs


def _with_tower(space: Space, text: Mapping[str, Any], pick: Pick) -> dict[str, Any]:
    """Each key of the tower's `fuzz.values` is drawn in turn, so a value may be an expression on those before it."""
    spec = tower_spec(space.spec)
    rules = spec.schema.config
    section = str(rules.section)
    kind = (space.fields.towers[section] or {}).get("model_type")
    config = {**text, section: {"model_type": kind} if kind else {}}
    for key, values in spec.schema.fuzz.values.items():
        node = config if key.startswith("outer.") else config[section]
        spellings = [name.removeprefix("outer.") for name in (key, *rules.aliases.get(key, ()))]
        for name in spellings:
            node.pop(name, None)
        if node is config:
            spellings = [name for name in spellings if f"outer.{name}" in space.fields.by_key] or spellings[:1]
        if key in spec.schema.fuzz.always or pick((True, True, True, True, False)):
            where = locate(spec.tree, ("fuzz", "values", key))
            scope = TowerScope(spec, config, space.blueprint(text).scope)
            node[pick(spellings)] = plain(scope.bind(as_tree(pick(values), where), where))
    return config


def _sizes(blueprint: TowerBlueprint, pick: Pick) -> tuple[tuple[int, int], ...]:
    """In cells."""
    tower = blueprint.tower
    options = tower.patches.options
    count = pick((1, 2, 1, 3))
    sizes = [(pick(_CELLS), pick(_CELLS)) for _ in range(count)]
    if options.pixels in ("images", "pieces"):  # these all have one size
        side = sizes[0][0]
        if options.positions and options.positions.lookup == "in_order":
            side = math.isqrt(options.positions.rows - tower.patches.leading) // options.merge
        sizes = [(side, side)] * count
    while len(sizes) > 1 and sum(height * width + 2 for height, width in sizes) > _LONGEST - 23:
        sizes.pop()
    return tuple(sizes)


Noise = Callable[..., Tensor]


def _images(options: PatchOptions, sizes: Sequence[Size], spare: int, noise: Noise) -> dict[str, Tensor]:
    height, width = (max(sides) * options.size + spare for sides in zip(*sizes, strict=True))
    return {"pixel_values": noise(len(sizes), options.channels, height, width)}


def _pieces(options: PatchOptions, sizes: Sequence[Size], spare: int, noise: Noise) -> dict[str, Tensor]:
    real = _images(options, sizes, spare, noise)["pixel_values"]
    pieces = torch.cat([real, torch.zeros_like(real[:1])])
    return {"pixel_values": pieces[None], "pixel_attention_mask": pieces[None, :, 0] != 0}


def _sized_images(options: PatchOptions, sizes: Sequence[Size], spare: int, noise: Noise) -> dict[str, Tensor]:
    return _images(options, sizes, 0, noise) | {"image_sizes": torch.tensor(sizes) * options.size}


def _cells(options: PatchOptions, sizes: Sequence[Size], spare: int, noise: Noise) -> dict[str, Tensor]:
    values = noise(sum(height * width for height, width in sizes), options.values)
    return {"pixel_values": values, "image_grid_thw": torch.tensor([(1, *size) for size in sizes])}


def _placed_patches(options: PatchOptions, sizes: Sequence[Size], spare: int, noise: Noise) -> dict[str, Tensor]:
    most = max(height * width for height, width in sizes) + _PADDING * options.merge**2
    places = torch.full((len(sizes), most, 2), -1)
    for own, (height, width) in zip(places, sizes, strict=True):
        own[: height * width] = torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1)
    return {"pixel_values": noise(len(sizes), most, options.values), "image_position_ids": places}


_FORMS = {
    "images": _images,
    "pieces": _pieces,
    "sized_images": _sized_images,
    "cells": _cells,
    "placed_patches": _placed_patches,
}
