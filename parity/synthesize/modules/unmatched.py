"""Naming the modules of the reference at which a search has stopped."""

from contextlib import suppress
from dataclasses import dataclass

from specloom.errors import SpecloomError
from specloom.parity.synthesize.config.fitting import as_spec
from specloom.parity.synthesize.modules.grafting import Grafter
from specloom.parity.synthesize.scoring import Score
from specloom.registry.factory import assemble


@dataclass(frozen=True)
class Unmatched:
    name: str  # its path in the reference, and its class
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
            found.append(Unmatched(module.describe(scorer.prefix), lacks_a_block, problem))
    if score.layer is None:
        return found
    with suppress(SpecloomError):
        planner = assemble(as_spec(score.tree), scorer.config, "config.json").planner
        places = {(module.layers[0], (score.part,)) for module in scorer.modules if score.layer in module.layers}
        own = [p for p in planner.parameters if p.place.block and (p.place.layer, p.place.path[:1]) in places]
        names = {way.name for parameter in own for way in planner.ways(parameter)}
        for module in scorer.modules:
            if score.layer in module.layers and module.stored & names:
                problem = f"{own[0].place.block} has its tensors, but no options were found that give its output"
                found.append(Unmatched(module.describe(scorer.prefix), False, problem))
    return found
