"""The configs that a spec and its reference both accept, and drawing from them."""

import json
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from specloom.engine.load.sharding import require_splittable
from specloom.errors import ConfigError, SpecError, SpecloomError
from specloom.parity.configs.cases import Case
from specloom.parity.configs.domains import Domain, domains
from specloom.parity.configs.fields import read_fields
from specloom.parity.configs.rope_draws import PAIRS, Pick, draw_rope, with_pairs
from specloom.parity.configs.towers import beside
from specloom.parity.reference import CANNOT_RUN, Reference, ReferenceUnavailable, brief
from specloom.registry.config.refusals import refuse_unimplemented
from specloom.registry.config.scope import ABSENT, Scope, Unevaluable
from specloom.registry.factory import Blueprint, build
from specloom.registry.language.editing import as_tree
from specloom.registry.language.tree import locate, plain, trail
from specloom.registry.spec import Spec
from specloom.registry.validate.outline import ROPE_KEYS, settings, used_keys

MAX_PARAMETERS = 1_500_000
MAX_STEERED_PARAMETERS = 24_000_000  # where a branch is reached only by large sizes
REPAIRS = 12  # how often the keys that a refusal names are drawn again
ROPE = "rope_parameters"  # stands for all of the rotary keys
LAYERS = "num_hidden_layers"

ASSUMED_OTHERWISE = "the spec assumes otherwise"
CANNOT_BUILD = "the spec cannot build it"
REFERENCE_REFUSES = "the reference refuses it"
TOO_LARGE = "it is too large"

# Across the edges of windows, pages (16) and recurrent chunks (64).
_LENGTHS = (5, 18, 1, 9, 2, 16, 17, 23, 33, 40, 64, 65, 70, 131)
PAST_BUDGET = 4  # where an indexer chooses keys, one sequence is so many times its budget, if a length allows


class Unusable(Exception):
    """This draw makes no config that both sides accept."""

    def __init__(self, reason: str, detail: str = "", keys: Iterable[str] = ()) -> None:
        super().__init__(f"{reason}: {detail}" if detail else reason)
        self.reason = reason
        self.keys = tuple(sorted(keys)) if isinstance(keys, set) else tuple(keys)


class FuzzRuleError(SpecError):
    """An assumption, a constraint or a fuzz value cannot be evaluated. Skipping the example would hide that."""


@dataclass(frozen=True)
class Choices:
    """What was drawn for a config, before the values that depend on others are worked out."""

    values: Mapping[str, Any]  # by the spec's name for each key; ABSENT for one that is left out
    names: Mapping[str, str]  # the spelling of each key
    rope: Mapping[str, Any]
    usual: bool = True  # whether a random draw could have made them
    assumed: bool = True  # whether they are held to `fuzz.assume`

    def unassumed(self) -> "Choices":
        return replace(self, usual=False, assumed=False)


class Space:
    def __init__(self, spec: Spec, reference: Reference, model_type: str, ranks: int = 1) -> None:
        self.spec = spec
        self.reference = reference
        self.model_type = model_type
        self.ranks = ranks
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
        return self.draw_with_choices(pick, backends, seed, Counter())[0]

    def draw_with_choices(
        self, pick: Pick, backends: Sequence[str], seed: int, redrawn: Counter[str]
    ) -> tuple[Case, Choices]:
        """`redrawn` counts, by reason, the configs that were refused on the way."""
        dtype = pick(("float32",) * 8 + ("bfloat16", "float16"))
        choices, config, every_expert = self._draw_config(pick, dtype != "float32", redrawn)
        lengths = [pick(_LENGTHS) for _ in range(pick((1, 2, 1, 3)))]
        if not every_expert:
            dtype = "float32"
            lengths[0] = max(lengths[0], self._past_budgets(config))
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
            served=pick((False,) * 15 + (dtype == "float32" and self.spec.has_head,)),
        )
        return case.changed(seed=zlib.crc32(f"{seed}{case.to_json()}".encode()) % 10_000), choices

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
            takes_list = theirs and theirs.declared and is_pattern and theirs.accepts(entries)
            return "".join(entries) if is_pattern and not takes_list else entries
        return pick(domain.values)

    def assemble(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """From dotted keys to a config as a file has it."""
        config: dict[str, Any] = {
            "model_type": self.model_type,
            **beside(self.fields.towers, values.get("hidden_size")),
        }
        inner = config
        if self.fields.section:
            inner = {"model_type": self.fields.config_class.model_type}
            config[self.fields.section] = inner
        for key, value in values.items():
            node = config if key.startswith("outer.") else inner
            *outer, last = key.removeprefix("outer.").split(".")
            for name in outer:
                node[name] = dict(node.get(name) or {})
                node = node[name]
            node[last] = value
        return json.loads(json.dumps(config))

    def flatten(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """The inverse of `assemble`."""
        section = self.fields.section
        values = dict[str, Any]()
        nested = {
            name.partition(".")[0] for domain in self.domains.values() for name in domain.spellings if "." in name
        }
        for key, value in config.get(section or "", config).items():
            if section or key not in self.fields.towers:
                values |= {f"{key}.{k}": v for k, v in value.items()} if key in nested else {key: value}
        if section:
            for key, value in config.items():
                if key != section and key not in self.fields.towers:
                    values[f"outer.{key}"] = value
        return {key: value for key, value in values.items() if key.removeprefix("outer.") != "model_type"}

    def blueprint(self, config: Mapping[str, Any]) -> Blueprint:
        """The built model, which must not be allocated. The last few are cached, since shrinking asks again."""
        key = json.dumps(config)
        blueprint = self._built.pop(key, None) or build(self.spec, config)
        self._built = dict([*self._built.items(), (key, blueprint)][-4:])
        return blueprint

    def admit(self, config: Mapping[str, Any], most: int = MAX_PARAMETERS, assume: bool = True) -> Blueprint:
        """Raises Unusable, with the keys to draw again, unless both sides accept `config`."""
        try:
            blueprint = self.blueprint(config)
        except ConfigError as error:
            raise self._refusal(config, error) from None
        try:
            require_splittable(blueprint, [blueprint.decoder], self.ranks)
        except ConfigError as error:
            raise Unusable("its sizes cannot be split", str(error), error.keys) from None
        if (size := blueprint.decoder.weights.num_parameters) > most:
            left_out = [key for key in blueprint.scope.values if blueprint.scope.given(key) is ABSENT]
            raise Unusable(TOO_LARGE, f"{size:,} parameters", left_out)
        if assume:
            self._check_assumptions(blueprint.scope)
        try:
            self.reference.config(config)
        except Exception as error:
            named = [key for key, domain in self.domains.items() if any(n in str(error) for n in domain.spellings)]
            if "rope" in str(error).lower():
                named.append(ROPE)
            raise Unusable(REFERENCE_REFUSES, brief(error), named or (ROPE, *self.domains)) from None
        return blueprint

    def draw_choices(self, pick: Pick) -> Choices:
        """A value and a spelling for every key. Either side may still refuse the config."""
        names = {key: pick(domain.spellings) for key, domain in self.domains.items()}
        return self.redrawn(Choices({}, names, {}), (ROPE, *self.domains), pick)

    def redrawn(self, choices: Choices, keys: Collection[str], pick: Pick) -> Choices:
        """`choices` with `keys` drawn again. If the number of layers is among them, so is every per-layer list."""
        values = dict(choices.values)
        own = [key for key in keys if key in self.domains]
        if LAYERS in own:
            values[LAYERS] = self.draw_value(LAYERS, pick, 0)
            own = [k for k, domain in self.domains.items() if (k in own or domain.form != "value") and k != LAYERS]
        layers = values.setdefault(LAYERS, ABSENT) if LAYERS in self.domains else pick((2, 1, 3, 4))
        values.update({key: self.draw_value(key, pick, layers) for key in own})
        rope = self._draw_rope(pick) if self._rotary and set(keys) & set(ROPE_KEYS) else choices.rope
        return replace(choices, values=values, rope=rope)

    def config_of(self, choices: Choices) -> dict[str, Any]:
        """Works out the values that depend on the others."""
        given = {key: value for key, value in choices.values.items() if value is not ABSENT}
        values = {choices.names[key]: value for key, value in given.items()}
        rope = dict(choices.rope)
        for key, value in given.items():
            if "$" in json.dumps(value):
                values[choices.names[key]] = self._evaluated(key, value, values)
        for key, value in choices.rope.items():
            if "$" in json.dumps(value):
                rope[key] = self._evaluated(key, value, values)
        if PAIRS in json.dumps(rope):
            fraction = next(iter(_found(rope, "partial_rotary_factor")), None)
            unscaled = self.assemble(values | ({"partial_rotary_factor": fraction} if fraction else {}))
            try:
                constants = self.blueprint(unscaled).decoder.weights.constants
            except ConfigError as error:
                raise self._refusal(unscaled, error) from None
            pairs = [array.shape[1] for key, (array, _) in constants.items() if "rope" in str(key)[:8]]
            rope = with_pairs(rope, pairs[0] if pairs else 4)
        return self.assemble(values | rope)

    def check_values(self, config: Mapping[str, Any]) -> None:
        """Works out every entry of `fuzz.values` for a config that is known to be good, drawn or not."""
        values = self.flatten(config)
        for key, entries in self.spec.schema.fuzz.values.items():
            if key not in self.domains and key not in self.rope_keys:
                continue
            for entry in entries:
                with suppress(Unusable):
                    self._evaluated(key, entry, values, known_good=True)

    def _evaluated(self, key: str, value: Any, values: Mapping[str, Any], known_good: bool = False) -> Any:
        known = self.assemble({name: other for name, other in values.items() if "$" not in json.dumps(other)})
        where = locate(self.spec.tree, ("fuzz", "values", key))
        try:
            return plain(Scope(self.spec, known, "config.json").bind(as_tree(value, where), where))
        except (ConfigError, SpecError) as error:
            if known_good or self.reference.runs(known):
                raise FuzzRuleError(f"{where}: fuzz.values.{key} cannot be evaluated: {error}") from None
            raise Unusable(CANNOT_RUN, str(error), getattr(error, "keys", ())) from None

    def _refusal(self, config: Mapping[str, Any], error: ConfigError) -> Unusable:
        """The reason for a `ConfigError`: the spec refuses the config on purpose, or fails to build it."""
        try:
            refuse_unimplemented(Scope(self.spec, config, "config.json"))
        except Unevaluable as fault:
            return self._unevaluable("a constraint", config, fault)
        except ConfigError:
            return Unusable("the spec refuses it", str(error), error.keys)
        return Unusable(CANNOT_BUILD, str(error), error.keys)

    def _unevaluable(self, what: str, config: Mapping[str, Any], error: SpecloomError) -> Unusable:
        """Raises `FuzzRuleError` if the reference runs the config. Otherwise the config is just unusable."""
        if self.reference.runs(config):
            raise FuzzRuleError(f"{what} cannot be evaluated for a config that the reference runs.\n{error}") from None
        return Unusable(CANNOT_RUN, str(error), getattr(error, "keys", ()))

    def _draw_config(
        self, pick: Pick, every_expert: bool, redrawn: Counter[str]
    ) -> tuple[Choices, dict[str, Any], bool]:
        """A config that both sides accept, and whether it uses every expert and key, as 16-bit examples need."""
        choices = self.draw_choices(pick)
        for repairs in range(REPAIRS):
            try:
                config = self.config_of(choices)
                blueprint = self.admit(config)
            except Unusable as refusal:
                if repairs == REPAIRS - 1:
                    raise
                redrawn[refusal.reason] += 1
                choices = self.redrawn(choices, refusal.keys, pick)
                continue
            except FuzzRuleError:
                raise
            except SpecError:  # the trial reports it
                values = {choices.names[key]: value for key, value in choices.values.items() if value is not ABSENT}
                return choices, self.assemble(values), False
            if every_expert:
                with suppress(Unusable):
                    return choices, self._with_every_expert(blueprint, choices), True
            break
        return choices, config, False

    def _draw_rope(self, pick: Pick) -> dict[str, Any]:
        sections = "mrope_section" in str(getattr(self.fields.config_class, "ignore_keys_at_rope_validation", ""))
        rope = draw_rope(pick, list(self.spec.schema.config.rope_by_kind), self._partial, sections)
        for key, values in self.spec.schema.fuzz.values.items():
            if key in ROPE_KEYS:
                if key == ROPE:  # the new form replaces all of the old keys
                    rope = {name: value for name, value in rope.items() if name not in ROPE_KEYS}
                rope = rope | {key: pick(values)}
        return rope

    def _with_every_expert(self, blueprint: Blueprint, choices: Choices) -> dict[str, Any]:
        sublayers = [sublayer for layer in blueprint.layers for sublayer in layer.values() if sublayer]
        values = dict(choices.values)
        for key, domain in self.domains.items():
            for path in (option.split(".") for option in domain.out_of):
                trails = (trail(sublayer, path) for sublayer in sublayers)
                totals = (found[-1][0][path[-1]] for found in trails if len(found) == len(path))
                values[key] = next(totals, values[key])
            if domain.ample:
                values[key] = domain.ample
        config = self.config_of(replace(choices, values=values))
        decoder = self.admit(config).decoder
        if any(mixture.selects for mixture in decoder.weights.mixtures):
            raise Unusable("some choice of experts remains")
        if any(budget < max(_LENGTHS) for budget in decoder.cache_layout.budgets):
            raise Unusable("some choice of keys remains")
        return config

    def _past_budgets(self, config: Mapping[str, Any]) -> int:
        """A length at which the model's indexers leave most keys unseen, or 0 if it has none that a test can pass."""
        try:
            budgets = self.blueprint(config).decoder.cache_layout.budgets
        except SpecloomError:  # the trial reports it
            return 0
        budget = max((budget for budget in budgets if budget < max(_LENGTHS)), default=0)
        return min(PAST_BUDGET * budget, max(_LENGTHS))

    def _check_assumptions(self, scope: Scope) -> None:
        for condition, reason in self.spec.schema.fuzz.assume.items():
            where = locate(self.spec.tree, ("fuzz", "assume", condition))
            for layer in range(scope.layer_count()):
                with scope.in_layer(layer), scope.tracking() as reads:
                    try:
                        holds = scope.evaluate(condition, where)
                    except (ConfigError, SpecError) as error:
                        raise self._unevaluable(f"{where}: this assumption", scope.outer, error) from None
                if not holds:
                    raise Unusable(ASSUMED_OTHERWISE, reason, reads)


def _presence(domain: Domain) -> tuple[Any, ...]:
    """What to pick from, to decide whether a config gives the key."""
    if domain.role != "read":
        return (ABSENT, True)
    return (True, ABSENT) if domain.form != "value" else (True, True, True, True, ABSENT)


def _found(node: Any, key: str) -> list[Any]:
    if not isinstance(node, Mapping):
        return []
    return [node[key]] if key in node else [value for child in node.values() for value in _found(child, key)]
