"""What `show` and `diff` look at: a model, a config, a spec file or a type."""

import os
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from specloom.registry.factory import Blueprint


class Subject(NamedTuple):
    blueprint: "Blueprint"
    note: str = ""  # where the sizes come from, for a spec that has none


def names_a_model(target: str) -> bool:
    from specloom.registry.spec import is_spec_path

    has_place = os.path.exists(target) or "/" in target or target.lower().endswith((".gguf", ".json"))
    return has_place and not is_spec_path(target)


def subject(target: str, spec: str | None = None) -> Subject:
    """It reads no weights."""
    from specloom.engine.load.opening import config_source
    from specloom.registry.spec import load_spec

    if names_a_model(target):
        return Subject(config_source(target).blueprint(spec, None))
    from specloom.parity.configs.example import example

    found = load_spec(spec or target)
    return Subject(*example(found, target if target in found.schema.model_type else found.model_type))
