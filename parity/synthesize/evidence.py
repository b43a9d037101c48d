"""The cases that a search learns from: a first, plain one, and then those that its draft gets wrong."""

import random
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from specloom.errors import SpecloomError
from specloom.parity.configs.cases import Case
from specloom.parity.configs.space import Space, Unusable
from specloom.parity.fuzz.trial import Inconclusive, run_case
from specloom.parity.reference import ReferenceUnavailable, brief
from specloom.parity.synthesize.library import SpecLibrary
from specloom.parity.synthesize.specimens import TOKENS, Specimen


@dataclass(frozen=True)
class Lesson:
    specimen: Specimen
    given: dict[str, Any]  # its config, with dotted keys
    suspects: dict[str, Any]  # those of its keys without which the draft agrees or, failing any, is refused


def first_lesson(spaces: Iterable[Space]) -> Lesson:
    """With sizes that differ, so that shapes tell the tensors apart, and all else as the reference defaults it."""
    problem = "no spec's sizes fit its config"
    name = ""
    for space, case in _first_cases(spaces):
        try:
            return Lesson(_specimen(space, case), space.flatten(case.config), {})
        except Exception as cause:
            problem = brief(cause)
            name = space.reference.name
    raise ReferenceUnavailable(f"{name or 'the reference'} cannot be built at a small size: {problem}")


def _first_cases(spaces: Iterable[Space]) -> Iterator[tuple[Space, Case]]:
    """Whole random configs come last, since a draft that is wrong in many ways at once is hard to mend."""
    draw = random.Random(0)
    whole = list[tuple[Space, Case]]()
    for space in spaces:
        cases = list(_drawn(space, draw, 12))
        bare = sorted(map(partial(_bare, space), cases), key=partial(_sameness, space))
        yield from ((space, case) for case in bare[:6])
        whole += [(space, case) for case in cases]
    yield from whole


def counterexample(space: Space, library: SpecLibrary, draw: random.Random, count: int) -> Lesson | None:
    """From up to `count` random configs. It costs less than fuzzing, since nothing is saved or loaded."""
    for case in _drawn(space, draw, count):
        if (lesson := lesson_from(space, library, case)) and _confirmed(space, lesson.specimen.case):
            return lesson
    return None


def lesson_from(space: Space, library: SpecLibrary, case: Case) -> Lesson | None:
    """The case with as few keys as still show the fault; None if one plain pass in float32 does not show it."""

    def tried(values: dict[str, Any], length: int) -> tuple[Specimen | None, bool]:
        """The specimen if the draft gets it wrong, and whether the two agree. Either may also refuse the config."""
        with suppress(Exception):
            simpler = Case(config=space.assemble(values), backends=case.backends, lengths=(length,), seed=case.seed)
            space.admit(simpler.config)
            specimen = _specimen(space, simpler)
            return (None, True) if specimen.agrees(space.spec.tree, library) else (specimen, False)
        return None, False

    values = space.flatten(case.config)
    length = max(case.lengths)
    if not (specimen := tried(values, length)[0]):
        return None
    if length > TOKENS and (shorter := tried(values, TOKENS)[0]):
        specimen = shorter
        length = TOKENS
    for layers in (2, 3):  # every edit is tried on it, so it had better be small
        if (fewer := _cut(space, values, layers)) and (found := tried(fewer, length)[0]):
            specimen = found
            values = fewer
            break
    sizes = _sizes(space, case)
    suspects = dict[str, Any]()
    needed = dict[str, Any]()
    padding = {key: value for key, value in sizes.items() if key.endswith("pad_token_id")}
    if any(values.get(key) != value for key, value in padding.items()):
        found, agrees = tried(values | padding, length)
        if agrees:
            return Lesson(specimen, values, {key: values.get(key) for key in padding})
        specimen, values = (found, values | padding) if found else (specimen, values)
    groups = [[key for key in values if key not in sizes]]
    while groups:  # halves, then quarters, of what could not be left out together
        group = groups.pop()
        fewer = {key: value for key, value in values.items() if key not in group} | padding
        found, agrees = tried(fewer, length)
        if found:
            specimen = found
            values = fewer
        elif len(group) > 1:
            groups += [group[: len(group) // 2], group[len(group) // 2 :]]
        else:
            (suspects if agrees else needed).update({key: values[key] for key in group})
    return Lesson(specimen, values, suspects or needed)


def _bare(space: Space, case: Case) -> Case:
    sizes = _sizes(space, case)
    return case.changed(config=space.assemble(_cut(space, sizes, 2) or sizes), lengths=(1,))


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


def _specimen(space: Space, case: Case) -> Specimen:
    return Specimen(space.reference, case, bool(space.fields.section))


def _confirmed(space: Space, case: Case) -> bool:
    """The fuzzer knows a fault from a near-tie in a router."""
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


def _sameness(space: Space, case: Case) -> float:
    """How many of its tensors' sizes coincide."""
    try:
        parameters = space.admit(case.config).decoder.inventory.parameters
    except (Unusable, SpecloomError):
        return float("inf")
    axes = {(axis.name, axis.options, axis.size) for p in parameters for axis in p.axes if p.columns}
    layers = len({p.place.layer for p in parameters}) - 1
    return (
        len(axes)
        - len({size for _, _, size in axes})
        + 0.4 * abs(layers - 2)
        + sum(p.rows.count == 1 for p in parameters if p.columns) / 4
    )
