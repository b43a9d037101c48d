"""The general rule, which makes a wrapper's spec from its text model's."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from specloom.errors import ConfigError, SpecError
from specloom.messages import shown
from specloom.registry import discovery
from specloom.registry.language.editing import as_tree, at, edited
from specloom.registry.language.files import SpecSource
from specloom.registry.language.schema import SpecFile
from specloom.registry.language.tree import REMOVE, Map, merge, settled
from specloom.registry.unknown import is_known_not_to_generate
from specloom.registry.wrappers.names import moved_names
from specloom.registry.wrappers.table import Wrapper, general_rule, table

_OUTER_FLAG = "outer.tie_word_embeddings"
_UNLISTED = Wrapper(own_head=True)

_log = logging.getLogger("specloom.specs")


@dataclass(frozen=True)
class Wrapping:
    model_type: str
    wrapper: Wrapper
    section: str  # of the config
    text_type: str
    vision_type: str | None = None

    @property
    def tower_parts(self) -> tuple[str, ...]:
        """None for a tower that no fragment describes."""
        towers = self.wrapper.vision
        return towers.get(self.vision_type or next(iter(towers), ""), ())

    def text_source(self) -> SpecSource:
        if source := discovery.find(self.text_type):
            return source
        raise SpecError(f'"{self.model_type}" wraps a text model, and {discovery.unknown_type(self.text_type)}')

    def applied_to(self, text: Map) -> Map:
        """From the tree of the text model's resolved spec to that of the wrapper's, which is as complete."""
        wrapper = self.wrapper
        general = table()
        defaults = merge(general.omitted.get(self.text_type, Map()), at(text, ("config", "defaults"), Map()))
        head = {} if wrapper.own_head else dict.fromkeys(("bias", "scale", "soft_cap"), REMOVE)
        layout = {
            "model_type": self.model_type,
            "architectures": REMOVE,
            "config": {"section": self.section, "defaults": defaults},
            "head": head,
        }
        tree = text
        for change in (layout, _tying(wrapper, text), wrapper.changes or {}):
            tree = settled(merge(tree, as_tree(change, general_rule())))
        within = [*wrapper.within, *general.within]
        names = moved_names(tree["weights"]["safetensors"], within, [*wrapper.towers, *general.towers])
        return edited(tree, ("weights", "safetensors"), names)


def wrapper_types() -> list[str]:
    """The wrappers that have a row in the table and no spec of their own."""
    return sorted(table().wrappers.keys() - set(discovery.model_types()))


def named(model_type: str) -> Wrapping | None:
    """A listed wrapper, around its usual text model."""
    _check_not_refused(model_type, "")
    wrapper = table().wrappers.get(model_type)
    text_type = wrapper and (wrapper.text or wrapper.default_text)
    return Wrapping(model_type, wrapper, table().sections[0], text_type) if wrapper and text_type else None


def of_config(config: Mapping[str, Any], origin: str) -> Wrapping | None:
    """None unless the config is that of a wrapper."""
    model_type = config["model_type"]
    _check_not_refused(model_type, f"{origin}: ")
    general = table()
    wrapper = general.wrappers.get(model_type, _UNLISTED)
    section = _section(config)
    if section is None and wrapper is not _UNLISTED and not wrapper.flat:
        raise ConfigError(f"{origin} lacks {general.sections[0]}, which describes the text model of {model_type}.")
    given = config[section].get("model_type") if section else None
    if not isinstance(given, str | None):
        raise ConfigError(f"{origin}: {section}.model_type must be text, not {shown(given)}.")
    if given in (model_type, *wrapper.text_aliases):
        given = None
    text_type = wrapper.text or given or wrapper.default_text
    if text_type is None or config.get("is_encoder_decoder") is True:
        return None
    if wrapper is _UNLISTED:
        if is_known_not_to_generate(model_type) or not discovery.find(text_type):
            return None
        _log.warning(
            '"%s" is not a known wrapper, so it is taken to run its %s unchanged. Test that with check --parity.',
            model_type,
            text_type,
        )
    return Wrapping(model_type, wrapper, section or general.sections[0], text_type, _vision_type(config))


def around(spec: SpecFile, config: Mapping[str, Any], origin: str) -> Wrapping | None:
    """For a spec that the caller chose. None unless it is a text model's, and the config is a wrapper's."""
    model_type = config.get("model_type")
    section = _section(config)
    if not (section and isinstance(model_type, str)) or spec.config.section or "num_hidden_layers" in config:
        return None
    _check_not_refused(model_type, f"{origin}: ")
    wrapper = table().wrappers.get(model_type, _UNLISTED)
    return Wrapping(model_type, wrapper, section, spec.model_type[0], _vision_type(config))


def _vision_type(config: Mapping[str, Any]) -> str | None:
    vision = config.get("vision_config")
    given = vision.get("model_type") if isinstance(vision, Mapping) else None
    return given if isinstance(given, str) and given != config["model_type"] else None


def _section(config: Mapping[str, Any]) -> str | None:
    return next((name for name in table().sections if isinstance(config.get(name), Mapping)), None)


def _check_not_refused(model_type: str, where: str) -> None:
    if cause := table().refused.get(model_type):
        raise SpecError(f'{where}"{model_type}" cannot be loaded, even for text alone: {cause}.')


def _tying(wrapper: Wrapper, text: Map) -> dict[str, Any]:
    own = at(text, ("head", "tied"), "$tie_word_embeddings")
    if own == f"${_OUTER_FLAG}":
        own = "$tie_word_embeddings"
    if wrapper.ties == "never":
        return {"head": {"tied": False}}
    if wrapper.ties == "as_text":
        return {"head": {"tied": own}}
    if wrapper.ties == "by_default":
        return {"config": {"defaults": {_OUTER_FLAG: True}}, "head": {"tied": f"${_OUTER_FLAG}"}}
    tied = f"${_OUTER_FLAG} or ({own})" if wrapper.ties == "either" else f"${_OUTER_FLAG}"
    return {"config": {"if_null": {_OUTER_FLAG: own}}, "head": {"tied": tied}}
