"""Fitting a spec's config section to a reference: its spellings, its defaults, and the keys that it lacks."""

import dataclasses
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeGuard

from specloom.parity.configs.fields import UNKNOWN, Fields
from specloom.parity.synthesize.config.formulas import learn_formula
from specloom.parity.synthesize.config.layer_rules import learn_rule
from specloom.parity.synthesize.library import RULE_KINDS, Snippet, SpecLibrary
from specloom.registry.config.scope import STANDARD_DEFAULTS, STANDARD_REQUIRED, declared_keys
from specloom.registry.language.editing import at, edited
from specloom.registry.language.expressions import is_expression
from specloom.registry.language.tree import REMOVE, Map
from specloom.registry.spec import Spec
from specloom.registry.validate.outline import ROPE_KEYS, keys_under, used_keys
from specloom.weights.mapping.names import alternatives

CANDIDATE_PATH = Path("draft.yaml")
BOOKKEEPING = re.compile("token_(id|index)|drop|initializer|init_std|use_cache|output_router|loss_coef|jitter")
_SIZES = {"hidden_size", "num_attention_heads"}
_FRACTION = "partial_rotary_factor"
_ROPE_SETTINGS = ("rope_type", "rope_theta", _FRACTION)
_NEVER_CONSTANT = {*STANDARD_REQUIRED, *ROPE_KEYS, "max_position_embeddings", "original_max_position_embeddings"}


def as_spec(tree: Map) -> Spec:
    return Spec.of(CANDIDATE_PATH, tree)


def declare_keys_of(tree: Map, snippet: Snippet, replace: bool = False) -> Map:
    """Copy the declarations of the keys that a snippet reads. With `replace`, they override the candidate's own."""
    theirs = snippet.source.tree.get("config", {})
    pending = sorted(snippet.keys)
    own = set(STANDARD_DEFAULTS) | set(STANDARD_REQUIRED) | {"layer"}
    if not replace:
        for kind in ("required", "defaults", *RULE_KINDS):
            own.update(at(tree, ("config", kind), ()))
    while pending:
        key = pending.pop()
        if key in own:
            continue
        own.add(key)
        if key in theirs.get("required", ()) and key not in at(tree, ("config", "required"), ()):
            tree = edited(tree, ("config", "required"), [*at(tree, ("config", "required"), []), key])
        for kind in ("defaults", "aliases", *RULE_KINDS):
            if key in theirs.get(kind, ()):
                tree = edited(tree, ("config", kind, key), theirs[kind][key])
                pending += keys_under(theirs[kind][key])
            elif replace and kind == "derived":
                tree = edited(tree, ("config", kind, key))
    return tree


@dataclasses.dataclass(frozen=True)
class ConfigFitter:
    fields: Fields
    library: SpecLibrary
    roles: Mapping[str, str]  # the reference's spelling of keys that specs spell otherwise
    filled: Mapping[str, Any]  # the reference's config, when no key is given
    synonyms: Mapping[str, str]  # the reference's keys that only set another key, with that key
    _rules: dict[str, str | None] = dataclasses.field(default_factory=dict)
    _formulas: dict[str, str | int | None] = dataclasses.field(default_factory=dict)

    @property
    def rope(self) -> Mapping[str, Any]:
        return (self.filled.get("rope_parameters") or {}) if "rope_parameters" in self.fields.by_key else {}

    @property
    def rope_by_kind(self) -> bool:
        return any(isinstance(value, dict) for value in self.rope.values())

    @cached_property
    def _plain_rope(self) -> Mapping[str, Any]:
        """The rotary settings as the reference completes them, for a config that names only their type."""
        plain = {"rope_type": "default"}
        return self.rope and self._constant(self.rope_given({"rope_parameters": dict(plain)}) or {**self.rope, **plain})

    @cached_property
    def _fraction_follows_sizes(self) -> bool:
        """Whether the reference works out the fraction that rotates from its widths."""
        widths = {key: size for key, size in self.filled.items() if key.endswith("_dim") and type(size) is int}
        found = (self.rope_given({key: 2 * size}).get(_FRACTION) for key, size in widths.items())
        return _FRACTION in self.rope and any(fraction not in (None, self.rope[_FRACTION]) for fraction in found)

    def _constant(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The rotary settings that hold for any sizes."""
        return {key: value for key, value in settings.items() if key != _FRACTION or not self._fraction_follows_sizes}

    def rope_given(self, given: Mapping[str, Any]) -> dict[str, Any]:
        with suppress(Exception):  # it refuses the keys, or has no rotary settings
            return dict(self.fields.config_class(**given).rope_parameters)
        return {}

    def spelling(self, key: str, tree: Map) -> str | None:
        """The reference's name for a key, if it has the key."""
        aliases = at(tree, ("config", "aliases", key), [])
        names = (key, *([aliases] if isinstance(aliases, str) else aliases), self.roles.get(key))
        return next((name for name in names if name in self.fields.by_key), None)

    def fit(self, tree: Map) -> Map:
        """The tree with the reference's spelling, default and rule for each key that it reads."""
        if "rope_parameters" not in self.fields.by_key and "rope_parameters" in used_keys(as_spec(tree)):
            theta: Any = STANDARD_DEFAULTS["rope_theta"]
            if name := self.spelling("rope_theta", tree):
                tree = with_default(tree, name, self.fields.by_key[name].default)
                theta = f"${name}"
            tree = edited(tree, ("config", "derived", "rope_parameters"), {"rope_theta": theta})
        if not self.rope_by_kind:
            own = self._constant(self.rope)
            unusual = any(own.get(key) != self._plain_rope.get(key) for key in _ROPE_SETTINGS)
            tree = edited(tree, ("config", "if_null", "rope_parameters"), own if unusual else REMOVE)
        for key in at(tree, ("config", "per_layer"), ()):
            tree = self._with_their_rule(tree, key)
        spec = as_spec(tree)
        declared = declared_keys(spec.schema.config)
        for key in used_keys(spec):
            if key in ("rope_theta", "partial_rotary_factor") and self.rope and not self.rope_by_kind:
                if not is_expression(at(tree, ("config", "defaults", key))) or not self._has_keys_of(tree, key):
                    tree = with_default(tree, key, self._plain_rope.get(key))
            elif name := self.spelling(key, tree):
                tree = self._with_their_default(tree, key, name)
            elif key in declared and key not in _NEVER_CONSTANT and not key.startswith("outer."):
                tree = _as_constant(self._with_null_rule(tree, key), key)
        return tree

    def unread(self, tree: Map) -> dict[str, Any]:
        """The reference's keys that the spec does not read, with their defaults."""
        read = {self.spelling(key, tree) for key in (*used_keys(as_spec(tree)), *at(tree, ("config", "fixed"), ()))}
        read |= {key for key, other in self.synonyms.items() if other in read}
        return {key: field.default for key, field in self.fields.by_key.items() if key not in read}

    def declaring(self, tree: Map, key: str) -> Map:
        """The tree with one more of the reference's keys declared, so that an expression may read it."""
        filled = self.filled.get(key)
        if self._is_per_layer_list(filled, tree) and key not in at(tree, ("config", "per_layer"), ()):
            tree = edited(edited(tree, ("config", "derived", key)), ("config", "per_layer", key), filled[0])
            return self._with_their_rule(tree, key)
        if key not in self.unread(tree) or key in at(tree, ("config", "per_layer"), ()):
            return tree
        default = self.fields.by_key[key].default
        return with_default(edited(tree, ("config", "derived", key)), key, None if default is UNKNOWN else default)

    def with_related_draws(self, tree: Map, source: Spec, every: bool = False) -> Map:
        """Copy the `fuzz.values` of another spec that tie one of the reference's keys to others, or `every` one."""
        rules = source.tree.get("fuzz", {})
        for key, values in rules.get("values", {}).items():
            related = keys_under(values)
            if (every or related) and all(self.spelling(name, source.tree) for name in (key, *related)):
                tree = edited(tree, ("fuzz", "values", key), values)
        always = [key for key in alternatives(rules.get("always")) if self.spelling(key, source.tree)]
        always = [key for key in always if every or at(tree, ("fuzz", "values", key))]
        if always:
            tree = edited(tree, ("fuzz", "always"), sorted({*at(tree, ("fuzz", "always"), ()), *always}))
        return tree

    def _has_keys_of(self, tree: Map, key: str) -> bool:
        return all(self.spelling(read, tree) for read in keys_under(at(tree, ("config", "defaults", key))))

    def _is_per_layer_list(self, value: Any, tree: Map) -> TypeGuard[list[Any]]:
        return isinstance(value, list) and len(value) == self.filled.get(self.spelling("num_hidden_layers", tree) or "")

    def _with_null_rule(self, tree: Map, key: str) -> Map:
        """Add an `if_null` rule for a key with no default: the reference's own list, or another spec's formula."""
        filled = self.filled.get(self.spelling(key, tree) or "")
        if isinstance(filled, list) and not self._is_per_layer_list(filled, tree):  # that needs a rule
            return edited(tree, ("config", "if_null", key), filled)
        if key not in at(tree, ("config", "if_null"), ()) and (learned := self._with_formula(tree, key, "if_null")):
            return learned
        snippets = (snippet for kind, snippet in self.library.rules.get(key, {}).values() if kind == "if_null")
        sizes = _SIZES.intersection(declared_keys(as_spec(tree).schema.config))
        snippet = next((snippet for snippet in snippets if snippet.keys and snippet.keys <= sizes), None)
        if snippet is None or key in at(tree, ("config", "if_null"), ()):
            return tree
        return edited(tree, ("config", "if_null", key), snippet.node)

    def _with_formula(self, tree: Map, key: str, kind: str, form: str = "{}") -> Map | None:
        """Add a rule of this `kind`: the formula by which the reference fills in a size. None if none was found."""
        name = self.spelling(key, tree)
        if name is None:
            return None
        if name not in self._formulas:
            self._formulas[name] = learn_formula(self.fields, name, self.filled)
        formula = self._formulas[name]
        if formula is None:
            return None
        own = {self.spelling(each, tree): each for each in used_keys(as_spec(tree))}
        for read in keys_under(formula):
            if read in own:
                formula = re.sub(rf"\${read}\b", f"${own[read]}", str(formula))
            else:
                tree = with_default(tree, read, self.fields.by_key[read].default)
        return edited(tree, ("config", kind, key), formula if form == "{}" else form.format(formula))

    def _with_their_rule(self, tree: Map, key: str) -> Map:
        name = self.spelling(key, tree)
        count = self.spelling("num_hidden_layers", tree)
        if name and count and name not in self._rules:
            self._rules[name] = learn_rule(self.fields, name, count, self.filled)
        rule = self._rules.get(name or "")
        if rule is None or rule == at(tree, ("config", "per_layer", key)):
            return tree
        for read in sorted(set(keys_under(rule)) - {"layer", "num_hidden_layers"}):
            if self._is_per_layer_list(self.filled.get(read), tree):
                tree = self.declaring(tree, read)
            else:
                tree = with_default(edited(tree, ("config", "derived", read)), read, self.fields.by_key[read].default)
        return edited(tree, ("config", "per_layer", key), rule)

    def _with_their_default(self, tree: Map, key: str, name: str) -> Map:
        names = [each for each in (name, *self.synonyms) if each != key and self.synonyms.get(each, each) == name]
        if set(names) - set(alternatives(at(tree, ("config", "aliases", key)))):
            tree = edited(tree, ("config", "aliases", key), names if len(names) > 1 else names[0])
        field = self.fields.by_key[name]
        stands_for_a_size = isinstance(field.default, str) and type(self.filled.get(name)) is int  # such as "auto"
        if stands_for_a_size and key not in at(tree, ("config", "derived"), ()):
            tree = self._with_formula(tree, key, "derived", f"${key} if is_number(${key}) else {{}}") or tree
        required = key in (*STANDARD_REQUIRED, *at(tree, ("config", "required"), ()))
        lacks_default = field.default is None or field.default is UNKNOWN
        if lacks_default and not required:
            tree = self._with_null_rule(tree, key)
        has_rule = any(key in at(tree, ("config", kind), ()) for kind in ("if_null", "per_layer"))
        if lacks_default and has_rule:
            return edited(tree, ("config", "defaults", key))
        if field.default is UNKNOWN or (required and key not in at(tree, ("config", "defaults"), ())):
            return tree
        if field.default is None and key in STANDARD_DEFAULTS:
            return edited(tree, ("config", "defaults", key))
        if field.default is None and not field.declared:
            return tree
        return with_default(tree, key, list(field.default) if isinstance(field.default, tuple) else field.default)


def with_default(tree: Map, key: str, value: Any) -> Map:
    current = at(tree, ("config", "defaults", key), STANDARD_DEFAULTS.get(key, UNKNOWN))
    return tree if current == value else edited(tree, ("config", "defaults", key), value)


def _as_constant(tree: Map, key: str) -> Map:
    """Replace a key by its default. The reference ignores the key, so the spec must too."""
    rules = tree.get("config", {})
    if key in rules.get("per_layer", ()) or key in rules.get("derived", ()):
        return tree
    known = {**STANDARD_DEFAULTS, **rules.get("defaults", {}), **rules.get("if_null", {})}
    required = alternatives(rules.get("required"))
    if key in required:  # no config will give it, so it has a value until an edit finds what stands for it
        tree = edited(tree, ("config", "required"), [other for other in required if other != key])
        tree = edited(tree, ("config", "defaults", key), known.setdefault(key, 1))
    return edited(tree, ("config", "derived", key), known[key]) if key in known else tree
