"""Naming the modules of the reference at which a search has stopped."""

from contextlib import suppress
from dataclasses import dataclass

from specloom.errors import SpecloomError
from specloom.parity.synthesize.config.fitting import as_spec
from specloom.parity.synthesize.modules.grafting import Grafter
from specloom.parity.synthesize.modules.stored import StoredModule
from specloom.parity.synthesize.scoring import Score
from specloom.registry.factory import assemble


@dataclass(frozen=True)
class Unmatched:
    module: StoredModule
    prefix: str  # of the layers' names
    lacks_a_block: bool  # no block declares its tensors, whatever the options
    problem: str

    def __str__(self) -> str:
        return f"No block matches {self.module.describe(self.prefix)}: {self.problem}."


def unmatched_modules(grafter: Grafter, score: Score) -> list[Unmatched]:
    """Those that have tensors with no place, or else the one whose output is the first to differ."""
    scorer = grafter.scorer
    found = []
    for module in scorer.modules:
        if module.stored & score.unplaced_names:
            lacks_a_block = grafter.has_no_block(module)
            problem = "none has its tensors" if lacks_a_block else "some of its tensors found no place"
            found.append(Unmatched(module, scorer.prefix, lacks_a_block, problem))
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
                found.append(Unmatched(module, scorer.prefix, False, problem))
    return found
