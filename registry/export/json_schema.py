"""The JSON Schema of a spec file, for editors.

It is the pydantic schemas of the file and of every block, loosened in the ways that the language
allows: any node may be an expression, a `match` or a removal, and may leave keys to what it extends.
"""

import inspect
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from specloom.blocks.catalog import BUILT_IN, block_names, find_block
from specloom.blocks.stack.residual import RESIDUAL, Residual
from specloom.blocks.stack.sublayer import SublayerOptions
from specloom.registry.language.ends import Ends
from specloom.registry.language.schema import SpecFile
from specloom.registry.language.tower import TowerEnds
from specloom.registry.towers import SHARED_KEYS

_EXPRESSION = {"type": "string", "pattern": r"\$", "description": "An expression on the config's keys, or $remove."}
_MATCH = {"type": "string", "pattern": r"\$", "description": "An expression whose value picks one of `cases`."}
_CHOICE = {"type": "object", "anyOf": [{"required": ["match"]}, {"required": ["cases"]}]}
_CASES = "What to merge over this node for each value: `a | b` for several, and `else` for the rest."
_TENSOR = {
    "name": {"type": "string", "description": "The tensor, with or without `.weight`. A leading / drops the prefixes."},
    "bias": {"type": "string", "description": "The bias, where it is not the name with `.bias`."},
    "transpose": {"type": "boolean", "description": "It is stored as [inputs, outputs]."},
    "ungroup": {"type": ["string", "integer"], "description": "Its fused roles alternate this often, or by this axis."},
    "alternating": {"type": "string", "description": "The leading roles that `ungroup` applies to, if not all."},
    "shape": {"type": ["array", "string"], "description": "Its stored shape, where -1 stands for the rest."},
    "bare": {"type": "boolean", "description": "It is written without `.weight`."},
    "permuted": {"type": ["object", "string", "null"], "description": "Roles, as `a | b`, whose rows were reordered."},
    "stored_as": {
        "type": ["object", "string", "null"],
        "description": "Roles, as `a | b`, that are stored as `one_plus` (1 + x), `exp` or `negative_exp` (-exp(x)).",
    },
    "after_layers": {"type": "boolean", "description": "The draft's layers are numbered on from the model's."},
    "prefix": {"type": ["string", "array"], "description": "Joined before the names within. A list is alternatives."},
    "layer_number": {"type": "integer", "description": "What {layer} is within. Layers that name a tensor share it."},
    "skip": {"type": ["string", "array"], "description": "Patterns of tensors that the model does not use."},
    "draft_layers": {"type": "integer", "description": "Layers stored after the last, which are skipped."},
}


def spec_schema(installed: bool = True) -> dict[str, Any]:
    """With `installed`, other packages' blocks are in it too."""
    names = block_names() if installed else BUILT_IN
    blocks = {name: block for name in names if (block := find_block(name))}
    models: list[type[BaseModel]] = [
        Ends,
        SublayerOptions,
        TowerEnds,
        *(block.options_type for block in blocks.values()),
    ]
    refs, top = models_json_schema([(model, "validation") for model in dict.fromkeys(models)])
    definitions = top["$defs"]
    for option in (option for definition in definitions.values() for option in definition["properties"].values()):
        if "$ref" in option:  # pydantic leaves out a description that repeats that of its type
            option.setdefault("description", definitions[option["$ref"].rpartition("/")[2]].get("description"))
    ends, step, tower = (definitions.pop(model.__name__)["properties"] for model in (Ends, SublayerOptions, TowerEnds))
    options = {
        name: definitions[refs[block.options_type, "validation"]["$ref"].rpartition("/")[2]]["properties"]
        for name, block in blocks.items()
    }
    for name, definition in definitions.items():
        definitions[name] = _loose_object(definition, name)
    rules = {name: block for name, block in blocks.items() if issubclass(block, Residual)}
    branches = {name: block for name, block in blocks.items() if name not in rules}
    definitions["Step"] = _with_block("Step", branches, options, step)
    definitions["Rule"] = _with_block("Rule", rules, options, {"block": {"description": "The residual rule."}})
    definitions["Names"] = _loose_object(
        {"type": ["object", "string", "array", "null"], "properties": _TENSOR}, "Names"
    )
    definitions["Names"] |= {"additionalProperties": _ref("Names"), "items": _ref("Names")}
    definitions["Deferred"] = {"anyOf": [_EXPRESSION, _CHOICE]}

    schema = SpecFile.model_json_schema()
    for definition in schema["$defs"].values():
        definition.pop("required", None)
        definition["properties"] = {key: _or_expression(value) for key, value in definition["properties"].items()}
    for key in ("safetensors", "mlx"):
        schema["$defs"]["Weights"]["properties"][key]["anyOf"][0] = _ref("Names")
    schema["$defs"]["GgufRules"]["properties"]["names"]["anyOf"][0] = _ref("Names")
    properties = schema["properties"]
    properties |= {key: _or_expression(properties[key]) for key in ("config", "draft", "chat", "training", "fuzz")}
    for key, value in ends.items():
        properties[key] = _loose(value) | {"description": properties[key]["description"]}
    rule = {"anyOf": [_ref("Rule"), _EXPRESSION, {"type": "null"}]}
    properties[RESIDUAL] = rule | {"description": properties[RESIDUAL]["description"]}
    steps = {"anyOf": [_ref("Step"), _EXPRESSION, {"type": "null"}]}
    definitions["Layer"] = _loose_object({"type": "object", "properties": {}}, "Layer") | {
        "additionalProperties": steps
    }
    properties["layer"] = _ref("Layer") | {"description": properties["layer"]["description"]}
    tower = {key: properties[key] for key in SHARED_KEYS} | {key: _loose(value) for key, value in tower.items()}
    vision = {"type": "object", "properties": tower, "additionalProperties": False}
    properties["vision"] = {"anyOf": [vision, _EXPRESSION], "description": properties["vision"]["description"]}
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return (
        dialect
        | schema
        | {"title": "specloom spec", "required": ["spec_version"], "$defs": schema["$defs"] | definitions}
    )


def _with_block(
    title: str, blocks: Mapping[str, type], options: dict[str, Any], common: dict[str, Any]
) -> dict[str, Any]:
    """The schema of a node that names one of `blocks`. It takes that block's `options`, and the `common` ones."""
    common = common | {"block": {"enum": sorted(blocks), "description": common["block"]["description"]}}
    every = dict(common)
    by_block = []
    for name, block in blocks.items():
        every = {key: {"description": value.get("description", "")} for key, value in options[name].items()} | every
        properties = _loose_object({"properties": common | options[name]}, title)
        rule = {"if": {"properties": {"block": {"const": name}}, "required": ["block"]}, "then": properties}
        by_block.append({"description": inspect.getdoc(block), **rule})
    return _loose_object({"type": "object", "properties": every}, title) | {"allOf": by_block}


def _ref(name: str) -> dict[str, Any]:
    return {"$ref": f"#/$defs/{name}"}


def _split(schema: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """What describes a value, and what constrains it."""
    about: dict[str, Any] = {key: schema[key] for key in ("description", "default") if key in schema}
    return about, {key: value for key, value in schema.items() if key not in (*about, "title")}


def _or_expression(schema: dict[str, Any]) -> dict[str, Any]:
    about, rules = _split(schema)
    return about | {"anyOf": [rules, _EXPRESSION]}


def _loose(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema of an option, which also accepts an expression or a `match`."""
    about, rules = _split(schema)
    # Groups of options have shorthands: a flag, a name or a list of names.
    shorthand = [{"type": ["boolean", "string", "array", "null"]}] if "$ref" in str(rules) else []
    computed = [{"type": "array", "contains": _EXPRESSION}] if "'array'" in str(rules) else []
    return about | {"anyOf": [rules, *shorthand, *computed, _ref("Deferred")]}


def _loose_object(schema: dict[str, Any], name: str) -> dict[str, Any]:
    """The schema of a map, in which no key is required and `match` and `cases` are allowed."""
    case = {"anyOf": [_ref(name), {"not": {"type": "object"}}]}
    properties = {key: _loose(value) for key, value in schema["properties"].items()}
    properties |= {"match": _MATCH, "cases": {"type": "object", "description": _CASES, "additionalProperties": case}}
    optional = {key: value for key, value in schema.items() if key != "required"}
    return {"additionalProperties": False, **optional, "properties": properties}
