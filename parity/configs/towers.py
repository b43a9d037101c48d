"""Small configs for a model's vision and audio towers, which are built and saved but never run."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, reduce
from typing import Any

import transformers

from specloom.parity.reference import Reference

SMALL = 32  # for any size past twice as much
_COUNTS = {"(depth|layers|blocks)$": 1, "heads$": 2}
_OF_ANOTHER_MODALITY = re.compile("vision|visual|image|video|audio|vq")

_TEXT_WIDTH = "as wide as the text model"

Sizes = dict[tuple[str, ...], Any]  # by path in the model's config


def tower_names(config_class: Any, section: str | None) -> tuple[str, ...]:
    """Beside a text model's own section, every other is a tower's. Without one, only its name tells."""
    parts = getattr(config_class, "sub_configs", {})
    return tuple(name for name in parts if (name != section if section else _OF_ANOTHER_MODALITY.search(name)))


@cache
def small_towers(model_class: Any, config_class: Any, section: str | None) -> dict[str, Any]:
    """By name, each tower's config, with every size made small that the model can still be built with."""
    reference = Reference(model_class, config_class)
    names = tower_names(config_class, section)
    whole = reference.config({}) if names else None
    settings = dict(entry for name in names for entry in _settings(getattr(whole, name), (name,)))
    kept = {path: value for path, value in settings.items() if type(value) is not int}

    width = getattr(whole.get_text_config(), "hidden_size", None) if whole else None

    def builds(sizes: Sizes) -> bool:
        for layers in (1, 4):  # few, for speed. Some models need one of each kind.
            text: dict[str, Any] = {"num_hidden_layers": layers}
            if section:
                text = {section: text | {"model_type": getattr(whole, section).model_type}}
            with suppress(Exception):  # it refuses these sizes
                reference.skeleton(_nested(sizes) | text)
                return True
        return False

    groups = [[path for path in settings if path not in kept]]
    if not names or builds(settings) or not builds(kept):
        return _nested(settings)
    for _ in range(2):  # a size may become free once a later one is small
        refused = []
        while groups:
            group = groups.pop(0)
            smaller = kept | {path: settings[path] for path in group}
            if builds(smaller):
                kept = smaller
            elif len(group) > 1:
                groups[:0] = group[: len(group) // 2], group[len(group) // 2 :]
            else:
                refused += group
        groups = [refused]
    joined = (path for path in groups[0] if reduce(getattr, path, whole) == width)
    return _nested(kept | dict.fromkeys(joined, _TEXT_WIDTH))


def beside(towers: Any, hidden_size: int | None) -> Any:
    """The towers' configs, for a text model of this width."""
    if not isinstance(towers, Mapping):
        return hidden_size if towers == _TEXT_WIDTH else towers
    return {key: beside(value, hidden_size) for key, value in towers.items() if hidden_size or value != _TEXT_WIDTH}


def _settings(config: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """The type of a tower and of each of its parts, and a small value for each size."""
    if not isinstance(config, transformers.PreTrainedConfig):
        yield path, config
        return
    yield (*path, "model_type"), config.model_type
    for key, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            yield from _settings(value, (*path, key))
        elif type(value) is int and not key.startswith("_"):
            count = next((count for pattern, count in _COUNTS.items() if re.search(pattern, key)), None)
            if count or value > 2 * SMALL:
                yield (*path, key), count or SMALL


def _nested(sizes: Mapping[tuple[str, ...], Any]) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for path, value in sizes.items():
        node = config
        for name in path[:-1]:
            node = node.setdefault(name, {})
        node[path[-1]] = value
    return config
