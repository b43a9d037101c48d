"""Making a failing case as small as it will go."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

from specloom.errors import SpecError
from specloom.parity.configs.cases import Case
from specloom.parity.configs.space import MAX_STEERED_PARAMETERS, FuzzRuleError, Space, Unusable
from specloom.registry.validate.outline import ROPE_KEYS

MAX_TRIALS = 200
GROWTH = 2  # leaving a key out may make the model this much larger
_NEVER = float("inf")

Move = tuple[Hashable, Case]  # what was simplified, and the result


def shrink(space: Space, case: Case, fails: Callable[[Case], bool]) -> Case:
    """Keeps each simplification after which the case still fails, until a whole pass finds none."""
    tried = {case.to_json()}
    assume = _size(space, case, assume=True) < _NEVER  # a steered case may break an assumption
    before = None
    size = _size(space, case, assume)
    while case != before:
        before = case
        rejected = set[Hashable]()
        while len(tried) < MAX_TRIALS:
            move = next((move for move in _moves(space, case) if move[0] not in rejected), None)
            if move is None:
                break
            name, simpler = move
            worth_trying = simpler.to_json() not in tried and _size(space, simpler, assume) <= GROWTH * size < _NEVER
            if worth_trying:
                tried.add(simpler.to_json())
            if worth_trying and fails(simpler):
                case = simpler
                size = _size(space, simpler, assume)
            else:
                rejected.add(name)
    return case


def _size(space: Space, case: Case, assume: bool) -> float:
    """The number of parameters, or infinity if either side refuses the config."""
    try:
        return space.admit(case.config, MAX_STEERED_PARAMETERS, assume).decoder.weights.num_parameters
    except (Unusable, FuzzRuleError):
        return _NEVER
    except SpecError:  # that is the failure itself
        return 1


def _moves(space: Space, case: Case) -> Iterator[Move]:
    """The simplifications to try, the largest first."""
    plain = {
        "served": False,
        "layout": "saved",
        "decoded": 0,
        "batch_tokens": 512,
        "dtype": "float32",
        "backends": case.backends[:1],
    }
    values = space.flatten(case.config)
    domain_of = {name: domain for domain in space.domains.values() for name in domain.spellings}

    def with_values(changed: dict[str, Any]) -> Case:
        return case.changed(config=space.assemble(changed))

    def without(*keys: str) -> Move:
        return ("without", keys), with_values({key: value for key, value in values.items() if key not in keys})

    yield "plain", case.changed(**plain)
    yield without(*(key for key, domain in domain_of.items() if domain.role != "read" and domain.optional))
    yield without(*ROPE_KEYS)
    yield from ((("layers", index), with_values(fewer)) for index, fewer in enumerate(_fewer_layers(space, values)))
    longest = max(case.lengths)
    for index, length in enumerate((1, 2, 5, *case.lengths, longest // 2, longest * 3 // 4, longest - 1)):
        if 0 < length < sum(case.lengths) and (case.dtype == "float32" or length >= 33):
            yield ("length", index), case.changed(lengths=(length,))
    yield from ((name, case.changed(**{name: value})) for name, value in plain.items())
    yield "backend", case.changed(backends=case.backends[-1:])
    for key, value in values.items():
        domain = domain_of.get(key)
        if domain is None or domain.optional or domain.role == "unread":
            yield without(key)
        if domain and domain.form == "value" and value in domain.values[1:] and key not in _layer_count(space):
            yield ("simplest", key), with_values({**values, key: domain.values[0]})
        if isinstance(value, dict):
            for inner in value:
                yield (key, inner), with_values({**values, key: {k: v for k, v in value.items() if k != inner}})


def _layer_count(space: Space) -> tuple[str, ...]:
    return space.domains["num_hidden_layers"].spellings if "num_hidden_layers" in space.domains else ()


def _fewer_layers(space: Space, values: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The config with only its first layer, only its last, all but the last, and all but the first."""
    forms = {name: domain.form for domain in space.domains.values() for name in domain.spellings}
    lists = [key for key, value in values.items() if forms.get(key) == "per_layer" and value]
    counts = [key for key in _layer_count(space) if key in values]
    count = 1
    if counts:
        count = values[counts[0]]
    elif lists:
        count = len(values[lists[0]])
    if count <= 1:
        return
    for kept in (slice(0, 1), slice(count - 1, count), slice(0, count - 1), slice(1, count)):
        layers = range(count)[kept]
        fewer = {**values, **dict.fromkeys(counts, len(layers)), **{key: values[key][kept] for key in lists}}
        for key in (key for key, value in values.items() if forms.get(key) == "layers" and value):
            fewer[key] = [layers.index(layer) for layer in values[key] if layer in layers]
        yield fewer
