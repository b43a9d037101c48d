"""Writes the pages that follow from the code and the specs."""

import inspect
import json
import statistics
import typing
from collections.abc import Container, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from specloom.blocks.catalog import BUILT_IN
from specloom.blocks.core.norm import NormOptions, NormOverride
from specloom.blocks.stack.residual import Residual
from specloom.blocks.stack.sublayer import SublayerOptions
from specloom.messages import models_in
from specloom.registry.discovery import SHIPPED
from specloom.registry.export.json_schema import spec_schema
from specloom.registry.language.ends import Ends
from specloom.registry.language.files import SpecSource, read_source
from specloom.registry.language.schema import Header, SpecFile
from specloom.registry.language.tower import TowerEnds
from specloom.registry.language.tree import Map, walk
from specloom.registry.spec import resolve
from specloom.registry.wrappers.table import table as wrapper_table
from specloom.weights.mapping.transforms import Permutation

DOCS = Path(__file__).parent
NOTICE = "<!-- Written by docs/generate.py: run `make docs`. -->\n"
_WORDS = {int: "whole number", float: "number", bool: "flag", str: "text", type(None): "null", Any: "any"}


def title(model: type[BaseModel]) -> str:
    name = model.__name__.removesuffix("Options")
    return "".join(f" {c.lower()}" if c.isupper() else c for c in name).strip().capitalize()


def type_of(annotation: Any) -> str:
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin is typing.Annotated:
        return type_of(arguments[0])
    if origin is typing.Literal:
        return ", ".join(f"`{json.dumps(value).strip(chr(34))}`" for value in arguments)
    if origin in (list, tuple, dict):
        return "map" if origin is dict else "list"
    if arguments:
        return " or ".join(dict.fromkeys(map(type_of, arguments)))
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return f"[{title(annotation).lower()}](#{title(annotation).lower().replace(' ', '-')})"
    return _WORDS[annotation]


def default_of(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if isinstance(field.default, int | float | str):
        return f"`{json.dumps(field.default).strip(chr(34))}`"
    return ""


def table(fields: dict[str, FieldInfo], inherited: Container[str] = ()) -> Iterator[str]:
    yield "\n| Key | Takes | Default | Meaning |\n| --- | --- | --- | --- |"
    for name, field in sorted(fields.items(), key=lambda item: not item[1].is_required()):
        default = "inherited" if name in inherited else default_of(field)
        meaning = " ".join(str(field.description).split())  # a line break would end the table
        yield f"| `{name}` | {type_of(field.annotation)} | {default} | {meaning} |"


def group(model: type[BaseModel]) -> Iterator[str]:
    yield f"\n### {title(model)}\n\n{inspect.cleandoc(model.__doc__ or '')}".rstrip()
    # An override's field defaults are never used: only the keys that a spec writes replace those of its norm.
    if issubclass(model, NormOverride) and model is not NormOptions:
        yield "\nAn omitted key that is marked as inherited takes its value from the spec's [norm](#norm)."
        yield from table(model.model_fields, inherited=NormOverride.model_fields)
    else:
        yield from table(model.model_fields)


def reference() -> Iterator[str]:
    yield "# Reference: the keys of a spec\n"
    yield "This page lists every key and block. [The spec language](spec-language.md) says how they combine.\n"
    yield "Any value under `norm`, `embedding`, `layer`, `final_norm` and `head` may be an expression or a `match`."
    yield "A group of keys that may be null also takes `true`, which turns it on with its defaults, and `false`,"
    yield "which turns it off.\n\n## The file"
    top = {
        name: FieldInfo.merge_field_infos(field, annotation=Ends.model_fields[name].annotation)
        if name in Ends.model_fields
        else field
        for name, field in SpecFile.model_fields.items()
    }
    yield from table(top)
    yield f"\n## Every sublayer\n\n{inspect.getdoc(SublayerOptions)}"
    yield from table(SublayerOptions.model_fields)
    for heading, rules in (("Blocks", False), ("Residual rules", True)):
        yield f"\n## {heading}"
        for name, block in BUILT_IN.items():
            if issubclass(block, Residual) == rules:
                yield f"\n### `{name}`\n\n{inspect.getdoc(block)}"
                yield from table(block.options_type.model_fields)
    yield "\n## Groups of keys"
    tables = [top, SublayerOptions.model_fields, *(block.options_type.model_fields for block in BUILT_IN.values())]
    groups: list[type[BaseModel]] = [Permutation, TowerEnds]  # the nodes that hold these have no model of their own
    tables.append(TowerEnds.model_fields)
    for fields in tables:  # it grows as groups are found
        for model in (model for field in fields.values() for model in models_in(field.annotation)):
            if model not in groups:
                groups.append(model)
                tables.append(model.model_fields)
    for model in sorted(groups, key=title):
        yield from group(model)
    yield from fragments()


def fragments() -> Iterator[str]:
    yield "\n## Fragments\n\nA spec takes one of these by name, as in `extends: [parts/decoder, parts/qk_norm]`."
    sources = [read_source(path) for path in sorted(SHIPPED.rglob("*.yaml"))]
    for path in sorted(SHIPPED.glob("*/*.yaml")):
        source = read_source(path)
        comment = takewhile(lambda line: line.startswith("#"), path.read_text().splitlines())
        folder = path.parent.name
        yield f"\n### [`{folder}/{path.stem}`](../specs/{folder}/{path.name})\n"
        yield " ".join(line.lstrip("# ") for line in comment) + "\n"
        if source.header.extends:
            yield f"- Extends: {', '.join(f'`{folder}/{Path(name).name}`' for name in source.header.extends)}"
        yield f"- Sets: {', '.join(f'`{key}`' for key in keys_set(source.tree.without(*Header.model_fields)))}"
        users = [user.path for user in sources if path in parents(user)]
        names = [str(user.relative_to(SHIPPED).with_suffix("")) for user in users]
        for name, wrapper in wrapper_table().wrappers.items():
            if any(f"{folder}/{path.stem}" in parts for parts in wrapper.vision.values()):
                names.append(name)
        yield f"- Used by: {', '.join(names)}"


def parents(source: SpecSource) -> list[Path]:
    return [source.path.parent / f"{name}.yaml" for name in source.header.extends]


def keys_set(tree: Map) -> Iterator[str]:
    """Each section's own keys. A derived value is named too, since a spec may override it."""
    for section, node in tree.items():
        for key in node if isinstance(node, Map) else ():
            if key == "derived":
                yield from (f"{section}.{key}.{name}" for name in node[key])
            else:
                yield f"{section}.{key}"
        if not isinstance(node, Map):
            yield section


def architectures() -> Iterator[str]:
    rows = []
    lengths = []
    for path in sorted(SHIPPED.glob("*.yaml")):
        source = read_source(path)
        spec = resolve(source)
        lines = len(path.read_text().splitlines())
        blocks = sorted(
            {node["block"] for _, node in walk(spec.tree["layer"]) if isinstance(node, Map) and "block" in node}
        )
        cells = [spec.schema.model_type, source.header.extends, blocks, list(spec.tree["weights"])]
        types, parents, used, formats = (", ".join(cell) for cell in cells)
        rows.append(f"| [{types}](../specs/{path.name}) | {parents} | {used} | {formats} | {lines} |")
        lengths.append(lines)
    count = sum(len(read_source(path).header.model_type) for path in SHIPPED.glob("*.yaml"))
    yield "# Supported architectures\n"
    yield f"specloom ships {count} model types in {len(rows)} specs."
    yield f"The median spec has {statistics.median_high(lengths)} lines, not counting the files that it extends."
    yield "[Coverage](coverage.md) says what is proved, and which types are left out.\n"
    yield "A spec with the `safetensors` format also loads `pytorch_model.bin` and quantised checkpoints."
    yield "Only a spec with the `gguf` format loads [GGUF files](gguf.md).\n"
    yield "| Model type | Extends | Blocks | Formats | Lines |\n| --- | --- | --- | --- | --- |"
    yield from rows


def pages() -> dict[Path, str]:
    return {
        DOCS / "reference.md": NOTICE + "\n".join(reference()) + "\n",
        DOCS / "architectures.md": NOTICE + "\n".join(architectures()) + "\n",
        DOCS / "spec.schema.json": json.dumps(spec_schema(installed=False), indent=1) + "\n",
    }


def main() -> None:
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
