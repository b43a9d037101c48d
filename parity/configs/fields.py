"""The keys that a reference's config class takes, whatever any spec says."""

import ast
import dataclasses
import inspect
import re
import sys
import typing
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import transformers
from huggingface_hub.dataclasses import type_validator

from specloom.parity.configs.towers import small_towers
from specloom.parity.reference import Reference

UNKNOWN: Any = inspect.Parameter.empty

_BOOKKEEPING = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
_BOOKKEEPING |= {"model_type", "auto_map", "torch_dtype", "self", "name_or_path", "num_labels", "quantization_config"}
_FROM_CONFIG = re.compile(r"getattr\(\s*(?:self\.)?config,\s*[\"']([a-z]\w*)[\"'],\s*([^()]*)")
_FROM_KWARGS = re.compile(r"kwargs\.(?:pop|get|setdefault)\(\s*[\"']([a-z]\w*)[\"'],?\s*([^()]*)")


@dataclass(frozen=True)
class ConfigField:
    default: Any = UNKNOWN
    annotation: Any = UNKNOWN
    words: tuple[str, ...] = ()  # text that the reference's code compares it with
    declared: bool = True  # false for a key that the code reads though its config class does not list it

    def accepts(self, value: Any) -> bool:
        if self.annotation is UNKNOWN or isinstance(self.annotation, str):
            return value is not None or (self.declared and self.default is None)
        try:
            type_validator("value", value, self.annotation)
        except (TypeError, ValueError):
            return False
        return True


@dataclass(frozen=True)
class Fields:
    """The keys of a config class, named as a spec names them: those outside `section` start with `outer.`."""

    config_class: Any  # of the text model
    by_key: Mapping[str, ConfigField]
    spellings: Mapping[str, str]  # other names that the class maps onto its own
    section: str | None
    towers: Mapping[str, Any]  # small configs for the parts that are not the text model


def read_fields(reference: Reference, section: str | None) -> Fields:
    config_class = reference.config_class
    outer = {}
    parts = getattr(config_class, "sub_configs", {})
    section = section if section in parts else None
    towers = small_towers(reference.model_class, config_class, section)
    if section:
        outer = {f"outer.{key}": field for key, field in _declared(config_class) if key not in parts}
        config_class = type(getattr(reference.config({}), section))
    by_key = dict(_declared(config_class))
    for name, kind in parts.items() if not section else ():
        if name in towers:
            by_key.pop(name, None)
        elif kind is not transformers.AutoConfig:
            by_key.pop(name, None)
            by_key |= {f"{name}.{key}": field for key, field in _declared(kind)}
    code = _source(sys.modules.get(config_class.__module__.replace("configuration_", "modeling_")))
    code += _source(sys.modules.get(reference.model_class.__module__))
    spellings = dict(getattr(config_class, "attribute_map", {}))
    config_code = _source(config_class)
    for key, default in (*_FROM_CONFIG.findall(code), *_FROM_KWARGS.findall(config_code)):
        computed = hasattr(config_class, key) or re.search(rf"self\.{key} = (?!kwargs)", config_code)
        if key not in {*by_key, *spellings, *_BOOKKEEPING} and not computed:
            by_key[key] = ConfigField(_literal(default), declared=False)
    for key, field in by_key.items():
        if isinstance(field.default, str):
            by_key[key] = dataclasses.replace(field, words=_words(key, field, code + config_code))
    return Fields(config_class, {**by_key, **outer}, spellings, section, towers)


def _declared(config_class: Any) -> Iterator[tuple[str, ConfigField]]:
    found = {}
    if dataclasses.is_dataclass(config_class):
        for field in dataclasses.fields(config_class):
            default = UNKNOWN if field.default is dataclasses.MISSING else field.default
            found[field.name] = ConfigField(default, field.type)
    for name, parameter in inspect.signature(config_class.__init__).parameters.items():
        if name not in found and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            found[name] = ConfigField(parameter.default)
    return ((name, field) for name, field in found.items() if name not in _BOOKKEEPING)


@cache
def _source(thing: Any) -> str:
    with suppress(OSError, TypeError):
        if isinstance(thing, type):
            classes = re.split(r"(?m)^(?=class )", inspect.getsource(sys.modules[thing.__module__]))
            return "".join(text for text in classes if re.match(rf"class {thing.__name__}\b", text))
        return text_model_code(inspect.getsource(thing))
    return ""


def text_model_code(code: str) -> str:
    """Without the classes of other modalities and tasks, which read other configs."""
    parts = re.split(r"(?m)^(?=class )", code)
    return "".join(text for text in parts if not re.match(r"class \w*(Vision|Audio|Classification|Question)", text))


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError):
        return UNKNOWN


def _words(key: str, field: ConfigField, code: str) -> tuple[str, ...]:
    tests = re.findall(rf"\b{key.rpartition('.')[2]}\s*(?:==|!=|not in|in)\s*([\[({{][^\])}}]*|\"[^\"]*\")", code)
    listed = [word for word in typing.get_args(field.annotation) if isinstance(word, str)]
    return tuple(dict.fromkeys([field.default, *listed, *re.findall(r'"([^"]*)"', " ".join(tests))]))
