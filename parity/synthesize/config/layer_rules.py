"""Learning the rule by which a reference fills in a per-layer list that a config leaves out.

The reference's config class is asked for the list under many settings, and the rule is the
shortest chain of conjunctions of simple tests that gives them all.
"""

import random
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import permutations
from typing import Any

from specloom.messages import shown
from specloom.parity.configs.fields import Fields
from specloom.registry.language.expressions import ExpressionError, evaluate

SETTINGS = 80
MAX_KINDS = 3
_COUNTS = re.compile("layer|pattern|interval|every|step|dense|period|freq")

Observation = tuple[dict[str, Any], Any]  # the values that a rule may read, with the entry that it must give


def learn_rule(fields: Fields, key: str, layer_count: str, filled: Mapping[str, Any]) -> str | None:
    """An expression on `$layer` and the reference's keys; None if its lists are not of this kind.

    `filled` is its config when no key is given.
    """
    own = {name: field for name, field in fields.by_key.items() if "." not in name and name != layer_count}
    counts = [name for name in layer_counts(fields) if name != layer_count]
    flags = [name for name, field in own.items() if type(field.default) is bool]
    windows = [
        name for name, field in own.items() if name.endswith("window") and field.accepts(None) and field.accepts(4)
    ]
    marks = [name for name in own if name != key and _marks_layers(filled.get(name), filled.get(layer_count))]
    observations = []
    draw = random.Random(0)
    for _ in range(SETTINGS):
        values: dict[str, Any] = {name: draw.randint(1, 6) for name in counts}
        values |= {name: draw.random() < 0.7 for name in flags}
        values |= {name: draw.choice((4, 4, 4, None)) for name in windows}
        values |= {name: draw.randrange(min(values[each] for each in counts)) for name in counts if "offset" in name}
        values[layer_count] = draw.randint(5, 13)
        values |= {name: [draw.randint(0, 1) for _ in range(values[layer_count])] for name in marks}
        with suppress(Exception):  # it refuses these settings
            entries = getattr(fields.config_class(**values), key)
            values["num_hidden_layers"] = values[layer_count]
            observations += [({**values, "layer": layer}, entry) for layer, entry in enumerate(entries)]
    kinds = list(dict.fromkeys(entry for _, entry in observations))
    if len(kinds) == 1:
        return kinds[0] if isinstance(kinds[0], str) else None
    if len(kinds) > MAX_KINDS:
        return None
    return _rule(_tests(counts, [*flags, *windows, *(f"{name}[$layer]" for name in marks)]), observations)


def _rule(tests: Sequence[str], observations: Sequence[Observation]) -> str | None:
    """The shortest chain of `a if test else ...` that gives every entry."""
    kinds = list(dict.fromkeys(entry for _, entry in observations))
    if len(kinds) == 1:
        return _word(kinds[0])
    rules = []
    for kind in kinds:
        found = _conjunction(tests, observations, kind)
        if found and (rest := _rule(tests, [each for each in observations if each[1] != kind])):
            rules.append(f"{_word(kind)} if {' and '.join(found)} else {rest}")
    return min(rules, key=len, default=None)


def layer_counts(fields: Fields) -> list[str]:
    """The keys that may count layers."""
    own = {name: field for name, field in fields.by_key.items() if "." not in name}
    return [name for name, field in own.items() if type(field.default) is int and _COUNTS.search(name)]


def condition_for(observations: Sequence[Observation], counts: Sequence[str], further: Sequence[str]) -> str | None:
    """A test that holds just where the observed entry is true. `further` are tests to try besides the usual ones."""
    tests = [*further, *_tests(counts, [])]
    if found := _conjunction(tests, observations, True):
        return " and ".join(found)
    if found := _conjunction(tests, observations, False):
        return f"not ({' and '.join(found)})"
    return None


def first_holding_at(layer: int, values: Mapping[str, Any]) -> list[str]:
    """Tests that hold for this layer and for none before it, those on a key first."""
    counts = [key for key, value in values.items() if type(value) is int and _COUNTS.search(key)]
    tests = _tests([key for key in counts if key != "num_hidden_layers"], [])
    found = []
    for test in tests:
        holds_at = [index for index in range(layer + 1) if _holds(test, {**values, "layer": index})]
        if holds_at == [layer]:
            found.append(test)
    return sorted(found, key=lambda test: test.count("$") == 1)


def _marks_layers(value: Any, count: Any) -> bool:
    return isinstance(value, list) and len(value) == count and all(entry in (0, 1) for entry in value)


def _tests(counts: Sequence[str], flags: Sequence[str]) -> list[str]:
    tests = [text for name in flags for text in (f"${name}", f"not ${name}")]
    for count in (*(f"${name}" for name in counts), *"123456"):
        for index in ("$layer", "($layer + 1)"):
            tests += [f"{index} % {count} == 0", f"{index} % {count} != 0"]
        tests += [f"$layer >= {count}", f"$layer < {count}"]
    for period, offset in permutations(counts, 2):
        tests += [f"$layer % ${period} {test} ${offset}" for test in ("==", "!=") if "offset" in offset]
    tests += [
        f"$layer % {count} {test} {rest}" for count in range(4, 7) for rest in range(1, 3) for test in ("==", "!=")
    ]
    return [*tests, "$layer + 1 < $num_hidden_layers", "$layer + 1 == $num_hidden_layers"]


def _conjunction(tests: Sequence[str], observations: Sequence[Observation], kind: Any) -> list[str]:
    """Tests that all hold exactly where the entry is `kind`; empty if there are none."""
    necessary = [test for test in tests if all(_holds(test, values) for values, entry in observations if entry == kind)]
    left = [values for values, entry in observations if entry != kind]
    chosen = list[str]()
    while left:
        passing = {test: list(filter(partial(_holds, test), left)) for test in necessary}
        best = min(passing, key=lambda test: len(passing[test]), default=None)
        if best is None or len(passing[best]) == len(left):
            return []
        left = passing[best]
        chosen.append(best)
    return sorted(chosen, key=tests.index)


def _holds(test: str, values: Mapping[str, Any]) -> bool:
    with suppress(ExpressionError):
        return bool(evaluate(test, values.get))
    return False


def _word(entry: Any) -> str:
    return entry if isinstance(entry, str) and entry.isidentifier() else shown(entry)
