"""What table.yaml says."""

from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field, InstanceOf

from specloom.registry.language.document import read_document
from specloom.registry.language.files import validated
from specloom.registry.language.schema import Section
from specloom.registry.language.tree import Map, Where

PATH = Path(__file__).resolve().with_name("table.yaml")

T = TypeVar("T")


def _one_by_one(rows: dict[str, Any]) -> dict[str, Any]:
    return {name.strip(): row for names, row in rows.items() for name in names.split("|")}


ByType = Annotated[dict[str, T], BeforeValidator(_one_by_one)]  # a key of the file may be `a | b`


class Wrapper(Section):
    """How one wrapper departs from the general rule."""

    text: str | None = None
    """The type of its text model, whatever the config says."""
    default_text: str | None = None
    """The type of its text model, where the config names none."""
    text_aliases: tuple[str, ...] = ()
    """Other names for `default_text`."""
    flat: bool = False
    """An older config may have the text model's keys at its top level."""
    ties: Literal["as_outer", "by_default", "either", "as_text", "never"] = "as_outer"
    """Whose `tie_word_embeddings` ties the head. If the outer config has none, `as_outer` goes by the text model's."""
    own_head: bool = False
    """It keeps the bias, scale and soft cap of the text model's head. Most wrappers put a plain matrix in its place."""
    within: tuple[str, ...] = ()
    """Further modules that may hold its text model."""
    towers: tuple[str, ...] = ()
    """Further patterns of tensors that are no part of its text model."""
    vision: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """By the type of its `vision_config`, the fragments that describe its tower. The first type is the default."""
    changes: InstanceOf[Map] | None = None
    """Merged over the text model's spec, as the body of a spec that extends it would be."""


class Table(Section):
    sections: list[str]
    """The keys of a config that may hold the text model's."""
    within: list[str]
    """The modules that may hold the text model, either whole or as its layers without its head."""
    towers: list[str]
    """Patterns of the tensors to skip. They match at the top of a checkpoint or under `model`, and no deeper."""
    omitted: ByType[InstanceOf[Map]]
    """By text type, the defaults of keys that its spec otherwise requires."""
    wrappers: ByType[Wrapper]
    refused: ByType[str]
    """Why a wrapper's text path is not that of a plain text model."""


@cache
def table() -> Table:
    tree = read_document(PATH)
    return validated(Table, tree, tree)


def general_rule() -> Where:
    """The line to cite for what the general rule adds to a spec."""
    return Where(PATH, 1)
