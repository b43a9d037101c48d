"""The values that the fuzzer tries for each key of a config.

They come from the spec's `fuzz` section, else from the options that the key feeds, else from how
the spec's expressions use it, else from its type.
"""

import ast
import re
import typing
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from specloom.blocks.core.activation import DRAWN_ACTIVATIONS, Name
from specloom.blocks.core.norm import DRAWN_EPSILONS
from specloom.blocks.core.options import DRAWN_WIDTHS
from specloom.parity.configs.fields import UNKNOWN, ConfigField, Fields
from specloom.parity.configs.rope_draws import THETAS
from specloom.registry.config.scope import STANDARD_DEFAULTS, case_names
from specloom.registry.language.document import scalar
from specloom.registry.language.expressions import is_expression, key_of, parse
from specloom.registry.language.tree import Map, plain, walk
from specloom.registry.spec import Spec
from specloom.registry.validate.outline import ROPE_KEYS, branches, settings, used_keys

LARGE = 64  # a default past this may be a size, which a test model cannot leave as it is

_STANDARD = {
    "vocab_size": (37, 64, 101),
    "hidden_size": (24, 48, 72, 60),
    "num_hidden_layers": (2, 1, 3, 4, 5),
    "max_position_embeddings": (256, 160, 512),
    "tie_word_embeddings": (False, True),
    "original_max_position_embeddings": (32, 16, 64),
}
_LAYER_KINDS = ("full_attention", "sliding_attention")


@dataclass(frozen=True)
class Domain:
    values: tuple[Any, ...]  # simplest first
    role: Literal["read", "fixed", "unread"]
    optional: bool  # whether a config may leave it out
    form: Literal["value", "per_layer", "layers"] = "value"  # a list with a value for each layer, or of layers
    spellings: tuple[str, ...] = ()
    out_of: tuple[str, ...] = ()  # options that say how many there are to pick from
    ample: int | None = None  # for a budget of keys, a value that holds any test sequence


@dataclass
class _Uses:
    """What a spec's tree shows of its keys."""

    # By key: the values to try for the option that it feeds, and the constants that it is compared with.
    drawn: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    compared: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    out_of: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    ample: dict[str, int] = field(default_factory=dict)
    indexed: set[str] = field(default_factory=set)  # read as `$key[$layer]`
    layer_sets: set[str] = field(default_factory=set)  # read as `$layer in $key`


def domains(spec: Spec, fields: Fields) -> dict[str, Domain]:
    rules = spec.schema.config
    uses = uses_of(spec)
    found = {}
    read = [key for key in used_keys(spec) if not key.startswith("rope_parameters.")]
    covered = {name for key in (*read, *rules.fixed) for name in (key, *rules.aliases.get(key, ()))}
    covered |= {key.rpartition(".")[0] for key in covered} - {"", "outer"}
    for key in dict.fromkeys((*read, *rules.fixed, *(k for k in fields.by_key if k not in covered))):
        if key in ROPE_KEYS or (key.startswith("outer.") and not fields.section):
            continue
        names = (key, *rules.aliases.get(key, ()))
        theirs = next((fields.by_key[name] for name in names if name in fields.by_key), None)
        role: Literal["read", "fixed", "unread"] = "read" if key in read else "unread"
        if key in rules.fixed:
            role = "fixed"
        form = _form(key, uses, theirs, role)
        values = _values(spec, key, role, form, uses, theirs)
        if form == "value" and key not in spec.schema.fuzz.values:
            values = _acceptable(values, theirs, nullable=role != "fixed" and key not in _STANDARD)
        if role == "unread" and theirs and form == "value":  # its default is tried by leaving it out
            values = [value for value in values if value != theirs.default or value is None] or values
        taken = tuple(name for name in names if name in {*fields.by_key, *fields.spellings, *fields.spellings.values()})
        optional = _optional(spec, key, role, theirs)
        out_of = tuple(uses.out_of[key])
        found[key] = Domain(_unique(values), role, optional, form, taken or (key,), out_of, uses.ample.get(key))
    return found


def _form(key: str, uses: _Uses, theirs: ConfigField | None, role: str) -> Any:
    if key in uses.indexed or (role == "unread" and key == "layer_types"):
        return "per_layer"
    holds_numbers = theirs and "list[int]" in str(theirs.annotation) and "token_id" not in key
    return "layers" if key in uses.layer_sets or (role == "unread" and holds_numbers) else "value"


def _values(spec: Spec, key: str, role: str, form: str, uses: _Uses, theirs: ConfigField | None) -> Sequence[Any]:
    rules = spec.schema.config
    if key in spec.schema.fuzz.values:
        return plain(spec.schema.fuzz.values[key])
    if role == "fixed":
        fixed = plain(rules.fixed[key])
        if fixed is None and theirs and not theirs.declared:
            return []  # the reference's code expects the key to be absent, and not null
        return fixed if isinstance(fixed, list) else [fixed]
    standard = key.removeprefix("outer.")
    if standard in _STANDARD:
        return _STANDARD[standard]
    if form == "per_layer":
        return [*uses.drawn[key], *uses.compared[key]] or (_LAYER_KINDS if role == "unread" else (1, 0))
    default = theirs.default if theirs else UNKNOWN
    if default is None or default is UNKNOWN:
        default = rules.defaults.get(key, STANDARD_DEFAULTS.get(key))
        if is_expression(default):  # one that only names a standard key shows this key's type
            default = _STANDARD.get(key_of(parse(default)) or "", (None,))[0]
    fitting = _acceptable(uses.drawn[key], theirs, nullable=False)
    words = [value for value in uses.compared[key] if isinstance(value, str)]
    if any(value is not None for value in fitting):
        return [*fitting, *uses.compared[key]]
    return [*_by_type(key, default, theirs, words), *uses.compared[key]]


def _by_type(key: str, default: Any, theirs: ConfigField | None, words: Sequence[str]) -> Sequence[Any]:
    annotation = theirs.annotation if theirs else UNKNOWN
    kinds = [type(default)] if default is not None else typing.get_args(annotation) or [annotation]
    if re.search(r"(image|video|audio)_token_(id|index)$", key):
        return (1000, 1001)  # past any test model's vocabulary, since a prompt that holds one is not text
    if re.search(r"token_(id|index)$", key):
        return (0, 1, 2)
    if bool in kinds:
        return (False, True)
    if float in kinds:
        if default and 0 < default <= 1e-4:
            return DRAWN_EPSILONS.values
        if default and default >= 1000:
            return THETAS
        return (0.1, 0.0) if re.search("drop|initializer|init_std|jitter", key) else (1.0, 0.6, 1.7)
    if re.search("eps(ilon)?$", key):
        return DRAWN_EPSILONS.values
    if int in kinds or (theirs and not theirs.declared and default is None and not words):
        if re.search("(_dim|dims)$", key):
            return (8, 16, 12)
        if (default or 0) > LARGE:
            return DRAWN_WIDTHS.values
        return (1, 2, 3, 0) if default == 0 else (1, 2, 3)
    if default in typing.get_args(Name):
        return DRAWN_ACTIVATIONS.values
    if theirs and theirs.words:
        return theirs.words
    return [default] if isinstance(default, str) else []


def _acceptable(values: Sequence[Any], theirs: ConfigField | None, nullable: bool) -> list[Any]:
    """Those that the reference's config class takes, with null where it takes that."""
    if theirs is None:
        return list(values)
    kept = [value for value in values if is_expression(value) or theirs.accepts(value)]
    if nullable and theirs.accepts(None) and kept:
        kept.append(None)
    return kept


def _optional(spec: Spec, key: str, role: str, theirs: ConfigField | None) -> bool:
    rules = spec.schema.config
    if key in spec.schema.fuzz.always:
        return False
    if key.startswith("outer.") and role == "read":  # wrappers disagree on what a missing outer key means
        return False
    if role == "read":
        given = key in {*rules.defaults, *rules.if_null, *rules.per_layer, *STANDARD_DEFAULTS}
        return given and key not in ("vocab_size", "hidden_size", "num_hidden_layers")
    return not (theirs and type(theirs.default) is int and theirs.default > LARGE and role == "unread")


def uses_of(spec: Spec) -> _Uses:
    uses = _Uses()
    rules = spec.tree.get("config", {})
    for setting in settings(spec):
        draw = setting.draw if is_expression(setting.value) else None
        if not draw:
            continue
        for key in _sources(parse(setting.value), rules):
            uses.drawn[key] = uses.drawn[key] or list(draw.values)
            if draw.out_of:
                uses.out_of[key].append(draw.out_of)
            if draw.ample:
                uses.ample[key] = draw.ample
    for _, node in walk(spec.without_gguf().tree.without("fuzz")):
        if isinstance(node, Map) and "match" in node:
            cases = [scalar(case_names(name)[0]) for name in node["cases"] if name != "else"]
            if not all(isinstance(case, bool) for case in cases):
                for key in _sources(parse(node["match"]), rules):
                    uses.compared[key] += cases
        if is_expression(node):
            _note_expression(uses, parse(node), rules)
    for key, rule in rules.get("per_layer", {}).items():
        uses.indexed.add(key)
        uses.compared[key] += [value for _, node in branches(rule, ()) for value in _outcomes(node)]
    return uses


def _note_expression(uses: _Uses, expression: ast.expr, rules: Map) -> None:
    for node in ast.walk(expression):
        if isinstance(node, ast.Subscript) and key_of(node.slice) == "layer":
            uses.indexed.update(_sources(node.value, rules))
        if isinstance(node, ast.Compare):
            if isinstance(node.ops[0], ast.In | ast.NotIn) and key_of(node.left) == "layer":
                uses.layer_sets.update(_sources(node.comparators[0], rules))
            for key in _sources(node.left, rules):
                uses.compared[key] += _constants(node.comparators[0])


def _sources(node: ast.expr, rules: Map, seen: tuple[str, ...] = ()) -> Iterator[str]:
    """The keys whose value an expression may pass on unchanged. `rules` is the spec's config section."""
    if isinstance(node, ast.IfExp | ast.BoolOp):
        results = (node.body, node.orelse) if isinstance(node, ast.IfExp) else node.values
        for result in results:
            yield from _sources(result, rules, seen)
        return
    if isinstance(node, ast.Subscript):
        yield from _sources(node.value, rules, seen)
        return
    key = key_of(node)
    if not key or key == "layer":
        return
    if key in rules.get("derived", ()) and key not in seen:
        kinds = ["derived"]
    else:
        yield key
        kinds = ["defaults", "if_null"] if seen.count(key) < 2 else []  # rules may read each other in a cycle
    for kind in kinds:
        for _, rule in branches(rules.get(kind, {}).get(key), ()):
            if is_expression(rule):
                yield from _sources(parse(rule), rules, (*seen, key))


def _constants(node: ast.expr) -> list[Any]:
    if isinstance(node, ast.List | ast.IfExp):
        parts = node.elts if isinstance(node, ast.List) else (node.body, node.orelse)
        return [value for part in parts for value in _constants(part)]
    if isinstance(node, ast.Name) and key_of(node) is None:
        return [scalar(node.id)]
    return [node.value] if isinstance(node, ast.Constant) else []


def _outcomes(rule: Any) -> list[Any]:
    """The constants that a rule may give."""
    if is_expression(rule):
        return _constants(parse(rule))
    return [] if isinstance(rule, Map | None) else [rule]


def _unique(values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple({repr(value): value for value in values}.values())
