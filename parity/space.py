"""The configs that a spec and its reference both accept, and drawing from them."""

import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from specloom.engine.ranks.splitting import require_splittable
from specloom.errors import ConfigError, SpecError
from specloom.parity.cases import Case
from specloom.parity.domains import Domain, domains
from specloom.parity.fields import read_fields
from specloom.parity.reference import Reference, ReferenceUnavailable, brief
from specloom.parity.rope_draws import PAIRS, Pick, draw_rope, with_pairs
from specloom.registry.factory import Blueprint, build
from specloom.registry.outline import ROPE_KEYS, settings, used_keys
from specloom.registry.scope import ABSENT, Scope
from specloom.registry.spec import Spec
from specloom.registry.tree import locate, trail

MAX_PARAMETERS = 1_500_000
REPAIRS = 12  # how often the keys that a refusal names are drawn again
ROPE = "rope_parameters"  # stands for all of the rotary keys

# Across the edges of windows, pages (16) and recurrent chunks (64).
_LENGTHS = (5, 18, 1, 9, 2, 16, 17, 23, 33, 40, 64, 65, 70, 131)


class Unusable(Exception):
    """This draw makes no config that both sides accept."""

    def __init__(self, reason: str, keys: Iterable[str] = ()) -> None:
        super().__init__(reason)
        self.keys = tuple(keys)


class Space:
    def __init__(self, spec: Spec, reference: Reference, model_type: str, ranks: int = 1) -> None:
        self.spec, self.reference, self.model_type, self.ranks = spec, reference, model_type, ranks
        try:
            self.fields = read_fields(reference, spec.schema.config.section)
        except Exception as cause:
            raise ReferenceUnavailable(f"the config of {reference.name} cannot be built: {brief(cause)}") from cause
        self.domains = domains(spec, self.fields)
        self.rope_keys = [key for key in ROPE_KEYS if key in used_keys(spec)]
        self._rotary = bool(self.rope_keys or self.fields.by_key.keys() & {ROPE, "rope_theta"})
        self._partial = any(s.option.endswith("rope.partial") and s.value for s in settings(spec))
        self._built: dict[str, Blueprint] = {}

    def draw(self, pick: Pick, backends: Sequence[str], seed: int) -> Case:
        dtype = pick(("float32",) * 8 + ("bfloat16", "float16"))
        config, exhaustive = self._draw_config(pick, exhaustive=dtype != "float32")
        lengths = [pick(_LENGTHS) for _ in range(pick((1, 2, 1, 3)))]
        if not exhaustive:
            dtype = "float32"
        elif dtype != "float32":
            lengths[0] = max(lengths[0], 33)  # a ratio of two errors needs enough values to be steady
        case = Case(
            config=config,
            backends=tuple(backends),
            lengths=tuple(lengths),
            decoded=pick((0, 3, 1, 6, 18)),
            batch_tokens=pick((512, 16, 512, 29, 64)),
            dtype=dtype,
            layout=pick(("saved", "in_memory", "sharded") if self.ranks == 1 else ("saved", "sharded")),
            ranks=self.ranks,
            served=pick((False,) * 15 + (dtype == "float32",)),
        )
        return case.changed(seed=zlib.crc32(f"{seed}{case.to_json()}".encode()) % 10_000)

    def draw_value(self, key: str, pick: Pick, layers: int) -> Any:
        domain = self.domains[key]
        if domain.optional and pick(_presence(domain)) is ABSENT:
            return ABSENT
        if domain.form == "layers" and key not in self.spec.schema.fuzz.values:
            return [layer for layer in range(layers) if pick((False, True, False))]
        if not domain.values:
            return self.reference.sample.get(key, ABSENT)
        if domain.form == "per_layer" and not isinstance(domain.values[0], list):
            entries = [pick(domain.values) for _ in range(layers)]
            theirs = self.fields.by_key.get(key)
            is_pattern = all(isinstance(e, str) and len(e) == 1 for e in entries)
            return (
                "".join(entries)
                if is_pattern and not (theirs and theirs.declared and theirs.accepts(entries))
                else entries
            )
        return pick(domain.values)

    def assemble(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """From dotted keys to a config as a file has it."""
        inner: dict[str, Any] = {"model_type": self.fields.config_class.model_type} if self.fields.section else {}
        config: dict[str, Any] = {
            "model_type": self.model_type,
            **({**self.fields.towers, self.fields.section: inner} if self.fields.section else {}),
        }
        for key, value in values.items():
            node = inner if self.fields.section and not key.startswith("outer.") else config
            *outer, last = key.removeprefix("outer.").split(".")
            for name in outer:
                node[name] = node = dict(node.get(name) or {})
            node[last] = value
        return json.loads(json.dumps(config))

    def flatten(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """The inverse of `assemble`."""
        section, values = self.fields.section, dict[str, Any]()
        nested = {
            name.partition(".")[0] for domain in self.domains.values() for name in domain.spellings if "." in name
        }
        for key, value in config.get(section or "", config).items():
            values |= {f"{key}.{k}": v for k, v in value.items()} if key in nested else {key: value}
        for key, value in config.items() if section else ():
            if key != section and value != self.fields.towers.get(key, ABSENT):
                values[f"outer.{key}"] = value
        return {key: value for key, value in values.items() if key.removeprefix("outer.") != "model_type"}

    def blueprint(self, config: Mapping[str, Any]) -> Blueprint:
        """To look at, and never to allocate: the last few are kept, since drawing and shrinking ask again."""
        key = json.dumps(config)
        blueprint = self._built.pop(key, None) or build(self.spec, config)
        self._built = dict([*self._built.items(), (key, blueprint)][-4:])
        return blueprint

    def admit(self, config: Mapping[str, Any]) -> Blueprint:
        """Raises Unusable, with the keys to draw again, unless both sides accept `config`."""
        try:
            blueprint = self.blueprint(config)
            self._check_assumptions(blueprint.scope)
        except ConfigError as error:
            raise Unusable(f"the spec refuses it: {error}", error.keys) from None
        try:
            require_splittable(blueprint, [blueprint.decoder], self.ranks)
        except ConfigError as error:
            raise Unusable(f"its sizes cannot be split: {error}", error.keys) from None
        if blueprint.decoder.inventory.num_parameters > MAX_PARAMETERS:
            left_out = [key for key in blueprint.scope.values if blueprint.scope.given(key) is ABSENT]
            raise Unusable("it is too large", left_out)
        try:
            self.reference.config(config)
        except Exception as error:
            named = [key for key, domain in self.domains.items() if any(n in str(error) for n in domain.spellings)]
            named += [ROPE] * ("rope" in str(error).lower())
            raise Unusable(f"the reference refuses it: {brief(error)}", named or (ROPE, *self.domains)) from None
        return blueprint

    def _draw_config(self, pick: Pick, exhaustive: bool) -> tuple[dict[str, Any], bool]:
        """A config, and whether it picks every expert."""
        drawn: dict[str, Any] = {}
        names = {key: pick(domain.spellings) for key, domain in self.domains.items()}
        rope: dict[str, Any] = {}
        keys: Iterable[str] = (ROPE, *self.domains)
        for _ in range(REPAIRS):
            self._redraw(drawn, [key for key in keys if key in self.domains], pick)
            if self._rotary and set(keys) & set(ROPE_KEYS):
                rope = self._draw_rope(pick)
            try:
                config = self._complete(drawn, names, rope)
                blueprint = self.admit(config)
            except Unusable as refusal:
                keys, last = refusal.keys, refusal
                continue
            except SpecError:  # the trial reports it
                return self.assemble({names[k]: v for k, v in drawn.items() if v is not ABSENT}), False
            if exhaustive:
                with suppress(Unusable):
                    return self._exhaustive(blueprint, drawn, names, rope), True
            return config, False
        raise last

    def _redraw(self, drawn: dict[str, Any], keys: list[str], pick: Pick) -> None:
        count = "num_hidden_layers"
        if count in keys:
            drawn[count] = self.draw_value(count, pick, 0)
            keys = [k for k, domain in self.domains.items() if (k in keys or domain.form != "value") and k != count]
        layers = drawn.setdefault(count, ABSENT) if count in self.domains else pick((2, 1, 3, 4))
        drawn.update({key: self.draw_value(key, pick, layers) for key in keys})

    def _draw_rope(self, pick: Pick) -> dict[str, Any]:
        sections = "mrope_section" in str(getattr(self.fields.config_class, "ignore_keys_at_rope_validation", ""))
        rope = draw_rope(pick, list(self.spec.schema.config.rope_by_kind), self._partial, sections)
        for key, values in self.spec.schema.fuzz.values.items():
            if key in ROPE_KEYS:
                rope = {k: v for k, v in rope.items() if key != ROPE or k not in ROPE_KEYS} | {key: pick(values)}
        return rope

    def _complete(self, drawn: Mapping[str, Any], names: Mapping[str, str], rope: Mapping[str, Any]) -> dict[str, Any]:
        """Works out the values that depend on the others."""
        values = {names[key]: value for key, value in drawn.items() if value is not ABSENT}
        where = locate(self.spec.tree, ("fuzz", "values"))
        try:
            for name in [name for name, value in values.items() if "$" in json.dumps(value)]:
                known = {k: v for k, v in values.items() if "$" not in json.dumps(v)}
                values[name] = Scope(self.spec, self.assemble(known), "config.json").bind(values[name], where)
            if PAIRS in json.dumps(rope):
                share = next(iter(_found(rope, "partial_rotary_factor")), None)
                plain = self.assemble(values | ({"partial_rotary_factor": share} if share else {}))
                constants = build(self.spec, plain).decoder.inventory.constants
                pairs = [array.shape[1] for key, (array, _) in constants.items() if "rope" in str(key)[:8]]
                rope = with_pairs(rope, pairs[0] if pairs else 4)
        except ConfigError as error:
            raise Unusable(f"the spec refuses it: {error}", error.keys) from None
        return self.assemble(values | dict(rope))

    def _exhaustive(
        self, blueprint: Blueprint, drawn: Mapping[str, Any], names: Mapping[str, str], rope: Mapping[str, Any]
    ) -> dict[str, Any]:
        steps = [step for layer in blueprint.layers for step in layer.values() if step]
        drawn = dict(drawn)
        for key, domain in self.domains.items():
            for path in (option.split(".") for option in domain.out_of):
                totals = (found[-1][0][path[-1]] for step in steps if len(found := trail(step, path)) == len(path))
                drawn[key] = next(totals, drawn[key])
        config = self._complete(drawn, names, rope)
        if self.admit(config).decoder.inventory.selects:
            raise Unusable("some choice of experts remains")
        return config

    def _check_assumptions(self, scope: Scope) -> None:
        for condition, reason in self.spec.schema.fuzz.assume.items():
            for layer in range(scope.layer_count()):
                with scope.in_layer(layer), scope.tracking() as reads:
                    if not scope.bind(condition, locate(self.spec.tree, ("fuzz", "assume", condition))):
                        raise Unusable(f"the spec assumes otherwise: {reason}", reads)


def _presence(domain: Domain) -> tuple[Any, ...]:
    if domain.role != "read":
        return (ABSENT, True)
    return (True, ABSENT) if domain.form != "value" else (True, True, True, True, ABSENT)


def _found(node: Any, key: str) -> list[Any]:
    if not isinstance(node, Mapping):
        return []
    return [node[key]] if key in node else [value for child in node.values() for value in _found(child, key)]
