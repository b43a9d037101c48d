"""Naming the modules of the reference at which a search has stopped."""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass

from specloom.errors import SpecloomError
from specloom.parity.synthesize.config.fitting import as_spec
from specloom.parity.synthesize.modules.grafting import Grafter
from specloom.parity.synthesize.name_patterns import split
from specloom.parity.synthesize.scoring import Score
from specloom.registry.factory import assemble


@dataclass(frozen=True)
class Unmatched:
    name: str  # its path in the reference, and its class
    kind: Hashable  # the same for its like in another layer, or under another config
    lacks_a_block: bool  # no block declares its tensors, whatever the options
    problem: str

    def __str__(self) -> str:
        return f"No block matches {self.name}: {self.problem}."


def unmatched_modules(grafter: Grafter, score: Score) -> list[Unmatched]:
    """Those that have tensors with no place, or else the one whose output is the first to differ."""
    scorer = grafter.scorer
    found = []
    for module in scorer.modules:
        if module.stored & score.unplaced_names:
            lacks_a_block = grafter.has_no_block(module)
            problem = "none has its tensors" if lacks_a_block else "some of its tensors found no place"
            found.append(Unmatched(module.describe(scorer.prefix), module.code, lacks_a_block, problem))
    stems = tuple(f"{scorer.prefix}{layer}.{module.name}." for module in scorer.modules for layer in module.layers)
    strays = [name for name in scorer.shapes if name in score.unplaced_names and not name.startswith(stems)]
    owners = {split(name, scorer.prefix)[0].rpartition(".")[0]: name.rpartition(".")[0] for name in reversed(strays)}
    for pattern, owner in reversed(owners.items()):
        found.append(Unmatched(owner, pattern, False, "its tensors found no place"))
    if score.layer is None:
        return found
    with suppress(SpecloomError):
        planner = assemble(as_spec(score.tree), scorer.config, "config.json").planner
        own = [p for p in planner.parameters if (p.place.layer, p.place.path) == (score.layer, (score.part,))]
        own = [parameter for parameter in own if parameter.place.block]
        names = {way.name for parameter in own for way in planner.ways(parameter)}
        for module in scorer.modules:
            stem = f"{scorer.prefix}{score.layer}.{module.name}."
            if score.layer in module.layers and any(name.startswith(stem) for name in names):
                problem = f"{own[0].place.block} has its tensors, but no options were found that give its output"
                found.append(Unmatched(module.describe(scorer.prefix), module.code, False, problem))
    return found
