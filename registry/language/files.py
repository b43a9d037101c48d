"""One spec file, read and identified but not yet resolved."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from specloom.errors import SpecError
from specloom.messages import dotted, first_of, sentence, shown
from specloom.registry.language.document import parse_document, read_spec_text
from specloom.registry.language.schema import SPEC_VERSION, Header
from specloom.registry.language.tree import Map, locate

ModelT = TypeVar("ModelT", bound=BaseModel)


@dataclass(frozen=True)
class SpecSource:
    path: Path
    tree: Map
    header: Header


def read_source(path: Path) -> SpecSource:
    return parse_source(read_spec_text(path), path.resolve())


@lru_cache(1024)  # by the text, since a quick edit can leave both the time and the size of a file unchanged
def parse_source(text: str, path: Path) -> SpecSource:
    tree = parse_document(text, path)
    if tree.get("spec_version") == str(SPEC_VERSION):
        tree["spec_version"] = SPEC_VERSION
    if "spec_version" in tree and tree["spec_version"] != SPEC_VERSION:
        raise SpecError(
            f"{tree.where['spec_version']}: spec_version is {shown(tree['spec_version'])}, but this release "
            f"reads version {SPEC_VERSION}. A newer file needs a newer specloom."
        )
    return SpecSource(path, tree, validated(Header, tree.only(Header.model_fields), tree))


def validated(model: type[ModelT], data: Map, root: Map, owner: str = "a spec") -> ModelT:
    try:
        return model.model_validate(data)
    except ValidationError as invalid:
        error = first_of(invalid.errors())
        path, message = sentence(error, model, owner, "key")
        parts = (str(locate(root, error["loc"])), dotted(path), message)
        raise SpecError(": ".join(filter(None, parts))) from None
