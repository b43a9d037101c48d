"""Learning the formula by which a reference's config class fills in a size that a config leaves out."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import permutations
from typing import Any

from specloom.parity.configs.fields import Fields
from specloom.registry.language.expressions import evaluate

SETTINGS = 12
_FACTORS = (2, 3, 4, 8, 16, 32, 64)


def learn_formula(fields: Fields, key: str, filled: Mapping[str, Any]) -> str | int | None:
    """An expression on the reference's other keys, or a constant. `filled` is its config when no key is given."""
    if type(filled.get(key)) is not int:
        return None

    def filled_in(values: Mapping[str, int]) -> Any:
        with suppress(Exception):  # it refuses these settings
            return getattr(fields.config_class(**values), key)
        return None

    defaults = {name: field.default for name, field in fields.by_key.items() if type(field.default) is int}
    inputs = [name for name, size in defaults.items() if filled_in({name: 2 * size}) not in (None, filled[key])]
    if not inputs:
        return int(filled[key])
    draw = random.Random(0)
    settings = [{name: defaults[name] * draw.randint(1, 4) for name in inputs} for _ in range(SETTINGS)]
    settings += [{name: defaults[name] + draw.randint(0, 9) for name in inputs} for _ in range(SETTINGS)]
    observed = [(values, size) for values in settings if (size := filled_in(values)) is not None]
    for formula in _formulas(inputs) if observed else ():
        if all(evaluate(formula, values.get) == size for values, size in observed):
            return formula
    return None


def _formulas(keys: Sequence[str]) -> Iterator[str]:
    if len(keys) == 1:
        yield f"${keys[0]}"
        for form in ("{1} * ${0}", "${0} // {1}", "ceil(${0} / {1})"):
            yield from (form.format(keys[0], factor) for factor in _FACTORS)
    forms = {2: ("${} // ${}", "${} * ${}", "${} + ${}", "${} - ${}", "2 * ${} // ${}"), 3: ("${} * ${} // ${}",)}
    for form in forms.get(len(keys), ()):
        yield from (form.format(*order) for order in permutations(keys))
