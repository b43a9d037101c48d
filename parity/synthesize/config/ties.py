"""Finding sizes that the reference ties together, such as heads times their width being twice the hidden size.

Random sizes hardly ever meet such a rule, so the fuzzer must be told to work one of them out from the others.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

from specloom.parity.configs.space import Space
from specloom.parity.synthesize.config.fitting import BOOKKEEPING, ConfigFitter, as_spec
from specloom.parity.synthesize.config.sections import config_for
from specloom.registry.language.editing import at, edited
from specloom.registry.language.tree import Map
from specloom.registry.validate.outline import keys_under, used_keys

_FREE = ("hidden_size", "num_attention_heads")  # other sizes follow from these, and not the other way round


def find_ties(space: Space, given: Mapping[str, Any]) -> dict[str, str]:
    """By key, the expression that it must equal. `given` is a config that the reference runs."""
    defaults = {key: field.default for key, field in space.fields.by_key.items()}
    sizes = {key: value for key, value in (defaults | dict(given)).items() if type(value) is int and value > 0}

    def runs_doubled(*keys: str) -> bool:
        return space.reference.runs(config_for(space, {**given, **{key: 2 * sizes[key] for key in keys}}))

    keys = (key for key in sizes if not BOOKKEEPING.search(key) and not re.search("vocab|position|layer|^outer", key))
    tied = [key for key in keys if not runs_doubled(key)]
    ties = {}
    for key in sorted(tied, key=lambda key: (key in _FREE, not key.endswith(("dim", "head")))):
        above = [other for other in tied if other != key and runs_doubled(key, other)] if key in tied else []
        if not above:
            continue
        below = [other for other in tied if other not in (key, *above) and runs_doubled(above[0], other)]
        if math.prod(sizes[each] for each in above) == math.prod(sizes[each] for each in (key, *below)):
            ties[key] = " // ".join([" * ".join(f"${each}" for each in above), *(f"${each}" for each in below)])
            tied = [other for other in tied if other not in (key, *above, *below)]
    return ties


def with_ties(fitter: ConfigFitter, tree: Map, ties: Mapping[str, str]) -> Map:
    own = {fitter.spelling(key, tree): key for key in used_keys(as_spec(tree))}
    for key, rule in ties.items():
        names = [own.get(each, each) for each in (key, *keys_under(rule))]
        if any(at(tree, ("fuzz", "values", name)) for name in names):
            continue
        for read in keys_under(rule):
            tree = fitter.declaring(tree, read)
        tree = edited(tree, ("fuzz", "values", names[0]), [re.sub(r"\w+", lambda m: own.get(m[0], m[0]), rule)])
        tree = edited(tree, ("fuzz", "always"), sorted({*at(tree, ("fuzz", "always"), ()), names[0]}))
    return tree
