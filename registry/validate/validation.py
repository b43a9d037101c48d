"""Checking a whole spec with no config at hand: every expression, every case, every option."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, get_args
from weakref import WeakSet

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from specloom.blocks.catalog import BUILT_IN, block_names, find_block
from specloom.blocks.stack.residual import RESIDUAL, Residual
from specloom.blocks.stack.sublayer import SublayerOptions
from specloom.errors import SpecError, did_you_mean
from specloom.messages import dotted, first_of, sentence, shown
from specloom.registry.config.scope import declared_keys
from specloom.registry.formats.files import unknown_format
from specloom.registry.language.ends import Ends
from specloom.registry.language.expressions import ExpressionError, is_expression, keys_in, parse, plain_word_advice
from specloom.registry.language.tree import KeyPath, Map, locate, walk
from specloom.registry.layer_names import LAYER_NUMBER
from specloom.registry.spec import Spec
from specloom.registry.validate.expansion import MAX_VARIANTS, Expansion, Unbound
from specloom.registry.validate.words import check_words, expressions_of, reads_gguf_metadata
from specloom.weights.mapping.names import ENTRY_KEYS, alternatives, names_key
from specloom.weights.mapping.transforms import CHANGE_KEYS, Permutation, StoredForm

SUBLAYER_WORK = 20  # checking a sublayer's options costs about as much as expanding this many nodes
MAX_NAMES = 256  # ways in which one tensor may be named


@dataclass(frozen=True)
class Variant:
    """One node with a case chosen at every `match` in it, and the options that it must fit."""

    path: KeyPath
    node: Map
    model: type[BaseModel]
    owner: str


_valid: WeakSet[Spec] = WeakSet()


def validate(spec: Spec) -> None:
    if spec in _valid:
        return
    _check_expressions(spec)
    check_words(spec)
    _check_chat(spec)
    expansion = Expansion(spec)
    for variant in variants(spec, expansion):
        check_options(spec, variant)
    sublayers = {name for layer in expansion.of(spec.tree["layer"]) for name in layer}
    for format, rules in spec.tree["weights"].items():
        if rules is None:
            continue
        root = tuple(names_key(format).split("."))
        if format != "mlx":  # that has only changes, and its files have no MTP head
            _check_mtp_head(spec, spec.names(format), root)
        for weights in expansion.of(spec.names(format)):
            expansion.spend(sum(1 for _ in walk(weights)))
            _check_weights(spec, weights, root, sublayers)
    _valid.add(spec)


def _check_chat(spec: Spec) -> None:
    name = spec.schema.chat.tool_format
    if name and (refusal := unknown_format(name)):
        raise _error(spec, ("chat", "tool_format"), refusal)


def variants(spec: Spec, expansion: Expansion) -> Iterator[Variant]:
    """Enough choices of cases that each case appears at least once."""
    for ends in expansion.of(spec.tree.only(Ends.model_fields)):
        yield Variant((), ends, Ends, "a spec")
    for rule in expansion.of(spec.tree.get(RESIDUAL)):
        if rule is not None and not (isinstance(rule, Map) and isinstance(rule.get("block"), Unbound)):
            options = rule_of(spec, rule).options_type
            yield Variant((RESIDUAL,), rule.without("block"), options, rule["block"])
    for count, layer in enumerate(expansion.of(spec.tree["layer"])):
        if count > MAX_VARIANTS:
            raise SpecError(f"{spec.tree.where['layer']}: there are more than {MAX_VARIANTS} cases.")
        for name, step in steps_of(spec, layer):
            path = ("layer", name)
            expansion.spend(SUBLAYER_WORK)
            yield Variant(path, step.only(SublayerOptions.model_fields), SublayerOptions, "a step")
            if not isinstance(step["block"], Unbound):
                options = block_of(spec, name, step).options_type
                yield Variant(path, step.without(*SublayerOptions.model_fields), options, step["block"])


def steps_of(spec: Spec, layer: Any) -> Iterator[tuple[str, Map]]:
    if not isinstance(layer, Map):
        raise SpecError(f"{spec.tree.where['layer']}: layer must be a map of steps.")
    for index, (name, sublayer) in enumerate(layer.items()):
        if sublayer is None:
            continue
        if index == 0 and isinstance(sublayer, Map) and sublayer.get("parallel"):
            raise SpecError(f"{sublayer.where['parallel']}: layer.{name}: the first step has none to be parallel to.")
        if not (isinstance(sublayer, Map) and "block" in sublayer):
            raise SpecError(f"{layer.where[name]}: layer.{name} needs a block: one of {', '.join(block_names())}.")
        yield name, sublayer


def block_of(spec: Spec, name: str, sublayer: Map) -> Any:
    given = sublayer["block"]
    block = find_block(given) if isinstance(given, str) else None
    if block is None:
        advice = did_you_mean(given, block_names()) or f" The blocks are {', '.join(block_names())}."
        raise SpecError(f"{sublayer.where['block']}: layer.{name}: there is no block {shown(given)}.{advice}")
    if issubclass(block, Residual):
        raise SpecError(f"{sublayer.where['block']}: layer.{name}: {given} is a residual rule. Put it under residual.")
    return block


def rule_of(spec: Spec, node: Any) -> Any:
    """The class that the spec's `residual` names."""
    given = node.get("block") if isinstance(node, Map) else None
    block = find_block(given) if isinstance(given, str) else None
    if block and issubclass(block, Residual):
        return block
    rules = [name for name, own in BUILT_IN.items() if issubclass(own, Residual)]
    advice = did_you_mean(given or "", rules) or f" The built-in rules are {', '.join(rules)}."
    if given is None:
        raise _error(spec, (RESIDUAL,), f"it needs a block.{advice}")
    raise SpecError(f"{node.where['block']}: residual: there is no residual rule {shown(given)}.{advice}")


def _check_expressions(spec: Spec) -> None:
    rules = spec.schema.config
    known = {"layer", *declared_keys(rules), *rules.derived}
    for path, text in expressions_of(spec):
        try:
            keys = keys_in(parse(text))
        except ExpressionError as error:
            stop = "" if str(error).endswith("?") else "."
            raise _error(spec, path, f"`{text[:90]}`: {error}{stop}") from None
        if reads_gguf_metadata(path):
            continue
        for key in keys:
            if key not in known and key.partition(".")[0] not in known | {"outer"}:
                advice = did_you_mean(key, known) or " List it under config.required or config.defaults."
                raise _error(spec, path, f"${key} is not declared.{advice}")
    for path, node in walk(spec.tree):
        if not (isinstance(node, Map) and node.keys() & {"match", "cases"}):
            continue
        if isinstance(node.get("match"), str) and node["match"] in known:
            raise _error(spec, path, f"match: {plain_word_advice(node['match'])}.")
        if not (is_expression(node.get("match")) and isinstance(node.get("cases"), Map) and node["cases"]):
            raise _error(spec, path, "match needs an expression, and beside it a map of cases.")


def check_options(spec: Spec, variant: Variant) -> None:
    if error := _first_error(variant.model, variant.node):
        also = tuple(SublayerOptions.model_fields) if variant.path[:1] == ("layer",) else ()
        path, message = sentence(error, variant.model, variant.owner, "option", also)
        own = error["loc"] and error["loc"][0] in variant.node
        where = locate(variant.node, error["loc"]) if own else locate(spec.tree, variant.path)
        raise SpecError(f"{where}: {dotted((*variant.path, *path))}: {message}")


def _first_error(model: type[BaseModel], node: Any) -> ErrorDetails | None:
    try:
        model.model_validate(node)
    except ValidationError as invalid:
        errors = [e for e in invalid.errors() if e["type"] == "extra_forbidden" or not _awaits_config(e["input"])]
        return first_of(errors) if errors else None
    return None


def _awaits_config(value: Any) -> bool:
    """Whether the value holds an expression, and so cannot be checked without a config."""
    items = value if isinstance(value, list) else [value]
    return any(isinstance(item, Unbound) for item in items)


def _check_mtp_head(spec: Spec, names: Map, root: KeyPath) -> None:
    if not spec.schema.draft:
        return
    declared = declared_keys(spec.schema.config)
    for key in spec.schema.draft.config.keys() - declared:
        raise _error(spec, ("draft", "config", key), f"{key} is not declared.{did_you_mean(key, declared)}")
    if not isinstance(names.get("draft"), Map):
        raise _error(spec, ("draft",), f"its tensors need a map of names, under {dotted(root)}.draft.")


def _check_weights(spec: Spec, weights: Any, root: KeyPath, sublayers: set[str]) -> None:
    for pattern in alternatives(weights.get("skip")):
        if not isinstance(pattern, str | Unbound | None):
            raise _error(spec, (*root, "skip"), "skip takes a list of patterns.")
    if not isinstance(weights.get("draft_layers"), int | Unbound | None):
        raise _error(spec, (*root, "draft_layers"), "draft_layers takes a count.")
    _check_group(weights.without("skip", "draft_layers"), root)
    if _most_names(weights.without("skip")) > MAX_NAMES:
        raise _error(spec, root, f"its alternatives give a tensor more than the limit of {MAX_NAMES} names.")
    for group in alternatives(weights.get("layer")):
        if not isinstance(group, Map):
            raise _error(spec, (*root, "layer"), "a map is needed, with a prefix and the names of each step.")
        for name in group.keys() - sublayers - {"prefix", LAYER_NUMBER, RESIDUAL}:
            if advice := did_you_mean(name, sublayers - group.keys()):
                raise SpecError(f'{group.where[name]}: {dotted(root)}.layer: there is no step "{name}".{advice}')


def _most_names(node: Any) -> int:
    """The most names that a tensor under `node` can have."""
    if isinstance(node, list):
        return sum(map(_most_names, node))
    if not isinstance(node, Map):
        return 1
    children = [value for key, value in node.items() if key not in ("prefix", *CHANGE_KEYS)]
    inner = max(map(_most_names, children), default=1)
    return inner * max(1, len(alternatives(node.get("prefix"))))


def _check_group(group: Map, path: KeyPath) -> None:
    types: dict[str, Any] = {"name": str, "bias": str, "prefix": str, "transpose": bool, "ungroup": str | int}
    types |= {"alternating": str, "after_layers": bool, LAYER_NUMBER: int, "bare": bool, "shape": int}
    is_entry = bool(group.keys() & set(ENTRY_KEYS))
    for key, value in group.items():
        here = f"{group.where[key]}: {dotted((*path, key))}"
        if is_entry and ("name" not in group or key not in ENTRY_KEYS):
            advice = did_you_mean(key, ENTRY_KEYS) if key not in ENTRY_KEYS else ""
            raise SpecError(f"{here}: a tensor takes a name, and may take {', '.join(ENTRY_KEYS[1:])}.{advice}")
        if key in CHANGE_KEYS:
            _check_changes(key, value, here)
            continue
        items = [value] if is_entry and key != "shape" else alternatives(value)
        for item in items:
            if isinstance(item, Map) and key not in types:
                _check_group(item, (*path, key))
            elif not isinstance(item, types.get(key, str) | Unbound | None) or (key == "ungroup" and _too_few(item)):
                raise SpecError(f"{here}: {shown(item)} will not do here.")


def _check_changes(kind: str, entries: Any, here: str) -> None:
    if not isinstance(entries, Map | None):
        raise SpecError(f"{here}: a map from roles to changes is needed.")
    for roles, node in (entries or {}).items():
        if kind == "stored_as" and not (isinstance(node, int | float | Unbound | None) or node in get_args(StoredForm)):
            forms = " or ".join(get_args(StoredForm))
            raise SpecError(f"{here}.{roles}: {shown(node)} is not implemented. It must be {forms}, or a factor.")
        if kind == "permuted" and node is not None and (error := _first_error(Permutation, node)):
            path, message = sentence(error, Permutation, "a permutation", "option")
            raise SpecError(f"{here}.{dotted((roles, *path))}: {message}")


def _too_few(groups: Any) -> bool:
    return isinstance(groups, int) and groups < 1


def _error(spec: Spec, path: KeyPath, message: str) -> SpecError:
    return SpecError(f"{locate(spec.tree, path)}: {dotted(path)}: {message}")
