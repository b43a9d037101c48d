"""The configs that a search learns from: first a plain one, and then those that the candidate gets wrong."""

import random
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from specloom.errors import SpecloomError
from specloom.parity.configs.cases import Case
from specloom.parity.configs.space import Space, Unusable
from specloom.parity.fuzz.trial import Inconclusive, run_case
from specloom.parity.reference import ReferenceUnavailable, brief
from specloom.parity.synthesize.config.sections import config_for
from specloom.parity.synthesize.config.sizes import distinct_sizes, with_small_sizes
from specloom.parity.synthesize.library import SpecLibrary
from specloom.parity.synthesize.scoring import TOKENS, Scorer


@dataclass(frozen=True)
class Counterexample:
    scorer: Scorer
    given: dict[str, Any]  # its config, with dotted keys
    # The keys without which the candidate agrees. If there are none, those without which the config is refused.
    suspects: dict[str, Any]


def first_example(spaces: Sequence[Space]) -> Counterexample:
    """A config whose sizes all differ, so that shapes tell the tensors apart. Other keys keep their defaults."""
    problem = "its config class refuses all the sizes that were tried"
    name = ""
    for space, case in _first_cases(spaces):
        try:
            given = {key: value for key, value in space.flatten(case.config).items() if "section" not in repr(value)}
            return Counterexample(_scorer(space, case), given, {})
        except Exception as cause:
            problem = brief(cause)
            name = space.reference.name
    raise ReferenceUnavailable(f"{name or 'the reference'} cannot be built at a small size: {problem}")


def _first_cases(spaces: Sequence[Space]) -> Iterator[tuple[Space, Case]]:
    """Whole random configs come last, since a candidate that is wrong in many ways at once is hard to mend."""
    draw = random.Random(0)
    whole = list[tuple[Space, Case]]()
    for space in spaces:
        cases = list(_drawn(space, draw, 12))
        bare = sorted(map(partial(_sizes_only, space), cases), key=partial(_ambiguity, space))
        yield from ((space, case) for case in bare[:6])
        whole += [(space, case) for case in cases]
    for space in spaces[:1]:
        choices = space.draw_choices(draw.choice)
        values = {choices.names[key]: value for key, value in choices.values.items() if type(value) is int}
        unchecked = Case(config=config_for(space, values), backends=("auto",), lengths=(1,))
        yield from ((space, each) for each in with_small_sizes(space, _sizes_only(space, unchecked), draw))
    yield from whole


def with_keys_given(space: Space, example: Counterexample, keys: Collection[str]) -> Counterexample:
    """The same model, from a config that states these keys. Specs other than the one it was drawn for require them."""
    filled = example.scorer.filled
    values = {key: filled[key] for key in sorted(keys) if type(filled.get(key)) is int} | example.given
    if values == example.given:
        return example
    return Counterexample(_scorer(space, example.scorer.case.changed(config=config_for(space, values))), values, {})


def with_distinct_sizes(space: Space, example: Counterexample) -> Counterexample:
    """The example with sizes that the candidate does not read made small and unlike, so that shapes tell them apart."""
    values = distinct_sizes(space, example.given, example.scorer.filled)
    if values == example.given:
        return example
    scorer = _scorer(space, example.scorer.case.changed(config=config_for(space, values)))
    return Counterexample(scorer, values, example.suspects)


def find_counterexample(space: Space, library: SpecLibrary, draw: random.Random, count: int) -> Counterexample | None:
    """One among up to `count` random configs. This costs less than fuzzing, since nothing is saved or loaded."""
    for case in _drawn(space, draw, count):
        example = minimized(space, library, case)
        if example and _confirmed(space, example.scorer.case):
            return example
    return None


def minimized(space: Space, library: SpecLibrary, case: Case) -> Counterexample | None:
    """The case with as few keys as still show the fault. None if one plain pass in float32 does not show it."""

    def attempt(values: dict[str, Any], length: int) -> tuple[Scorer | None, bool]:
        """A scorer if the two sides differ, and whether they agree. If either refuses the config, neither holds."""
        with suppress(Exception):
            simpler = Case(config=config_for(space, values), backends=case.backends, lengths=(length,), seed=case.seed)
            space.admit(simpler.config)
            scorer = _scorer(space, simpler)
            if scorer.agrees(space.spec.tree, library):
                return None, True
            return scorer, False
        return None, False

    values = space.flatten(case.config)
    length = max(case.lengths)
    scorer, _ = attempt(values, length)
    if not scorer:
        return None

    # Every edit is tried on this example, so it should have few tokens and few layers.
    if length > TOKENS:
        shorter, _ = attempt(values, TOKENS)
        if shorter:
            scorer = shorter
            length = TOKENS
    for layers in (2, 3):
        fewer = _cut(space, values, layers)
        if not fewer:
            continue
        found, _ = attempt(fewer, length)
        if found:
            scorer = found
            values = fewer
            break

    sizes = _sizes(space, case)
    padding = {key: value for key, value in sizes.items() if key.endswith("pad_token_id")}
    if any(values.get(key) != value for key, value in padding.items()):
        found, agrees = attempt(values | padding, length)
        if agrees:
            return Counterexample(scorer, values, {key: values.get(key) for key in padding})
        if found:
            scorer = found
            values = values | padding

    # Leave out groups of keys. A group that cannot be left out whole is tried in halves.
    suspects = dict[str, Any]()
    needed = dict[str, Any]()
    groups = [[key for key in values if key not in sizes]]
    while groups:
        group = groups.pop()
        fewer = {key: value for key, value in values.items() if key not in group} | padding
        found, agrees = attempt(fewer, length)
        if found:
            scorer = found
            values = fewer
        elif len(group) > 1:
            groups += [group[: len(group) // 2], group[len(group) // 2 :]]
        elif agrees:
            suspects |= {key: values[key] for key in group}
        else:
            needed |= {key: values[key] for key in group}
    return Counterexample(scorer, values, suspects or needed)


def _sizes_only(space: Space, case: Case) -> Case:
    sizes = _sizes(space, case)
    return case.changed(config=config_for(space, _cut(space, sizes, 2) or sizes), lengths=(1,))


def _cut(space: Space, values: dict[str, Any], layers: int) -> dict[str, Any] | None:
    """The same config with its first few layers only; None if it has no more."""
    key = next((name for name in space.domains["num_hidden_layers"].spellings if name in values), None)
    if key is None or values[key] <= layers:
        return None
    lists = {name for domain in space.domains.values() if domain.form == "per_layer" for name in domain.spellings}
    cut = {name: value[:layers] for name, value in values.items() if name in lists and isinstance(value, list | str)}
    return values | cut | {key: layers}


def _drawn(space: Space, draw: random.Random, count: int) -> Iterator[Case]:
    for _ in range(count):
        with suppress(Unusable, SpecloomError):
            yield space.draw(draw.choice, ["auto"], 0).changed(dtype="float32")


def _scorer(space: Space, case: Case) -> Scorer:
    return Scorer(space.reference, case)


def _confirmed(space: Space, case: Case) -> bool:
    """Whether the fuzzer fails the case too. Unlike a `Scorer`, it can tell a fault from a near-tie in a router."""
    with suppress(Inconclusive):
        return run_case(space.spec, space.reference, case) is not None
    return False


def _sizes(space: Space, case: Case) -> dict[str, Any]:
    """The keys of a case that keep its model small."""
    needed = {name for domain in space.domains.values() if not domain.optional for name in domain.spellings}
    needed = {name for name in needed if not re.search("token_(id|index)$", name)}  # large, but no sizes
    sizes = {name for domain in space.domains.values() if domain.role == "read" for name in domain.spellings}
    sizes &= {name for name, field in space.fields.by_key.items() if field.declared} | space.fields.spellings.keys()
    values = space.flatten(case.config)
    kept = {k: v for k, v in values.items() if k in needed or (k in sizes and type(v) is int)}
    return kept | {key: 0 for key in space.domains if key.endswith("pad_token_id")}


def _ambiguity(space: Space, case: Case) -> float:
    """How hard it is to tell the case's tensors apart by shape. The lowest has distinct sizes and two layers."""
    try:
        parameters = space.admit(case.config).decoder.weights.parameters
    except (Unusable, SpecloomError):
        return float("inf")
    axes = {(axis.name, axis.options, axis.size) for p in parameters for axis in p.axes if p.columns}
    layers = len({p.place.layer for p in parameters}) - 1
    repeated_sizes = len(axes) - len({size for _, _, size in axes})
    single_units = sum(p.rows.count == 1 for p in parameters if p.columns)  # such as a projection with one head
    return repeated_sizes + 0.4 * abs(layers - 2) + single_units / 4
