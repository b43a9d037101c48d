"""Scoring a candidate: how far its values are from those of one tiny reference model."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from specloom.blocks.stack.decoder import EveryTap, Tap
from specloom.engine.execute.placement import Placement, choose_backend
from specloom.errors import ResourceError
from specloom.parity.bounds import FLOAT32_BOUND, largest_error
from specloom.parity.configs.cases import Case
from specloom.parity.locate.divergence import HEAD, Trace, trace
from specloom.parity.locate.single_step import standalone_runner
from specloom.parity.reference import Reference
from specloom.parity.synthesize.config.fitting import as_spec
from specloom.parity.synthesize.library import SpecLibrary
from specloom.parity.synthesize.name_patterns import layer_prefix, split
from specloom.parity.synthesize.placing import measure_fit, place
from specloom.parity.synthesize.stored_modules import StoredModule, stored_modules
from specloom.parity.synthesize.towers import stored_tensors, with_skips
from specloom.registry.factory import Blueprint, assemble
from specloom.registry.language.editing import at
from specloom.registry.language.tree import Map
from specloom.weights.tensors import TensorDict
from specloom.weights.transfer import transfer

TOKENS = 21  # enough to pass a page, and the windows that are drawn
_FEW_WORDS = 20  # that any test model has in its vocabulary
_GROSS = 50  # times the first error, which is more than that error can grow to
UNBUILT = 1e6  # the cost of a candidate that cannot be built
MISPLACED = 1e3  # the least cost of a candidate whose tensors do not fit


@dataclass(frozen=True)
class Score:
    """A cost of 0 is agreement. Its whole part counts what is wrong, and its fraction grows with the first error."""

    cost: float
    tree: Map  # the candidate, with any tensors that could be placed
    part: str | None = None  # where it first diverges
    unplaced: list[str] = field(default_factory=list)
    layer: int | None = None  # of that part
    unmatched_words: frozenset[str] = frozenset()  # from the names of unfilled parameters and unplaced tensors
    unplaced_names: frozenset[str] = frozenset()  # whole, where `unplaced` has patterns
    block: str | None = None  # of the part that first diverges


class Scorer:
    """The reference's model for one case, against which any number of candidates are scored."""

    def __init__(self, reference: Reference, case: Case) -> None:
        self.reference = reference
        self.config = case.config
        self.case = case.changed(lengths=(max(TOKENS, *case.lengths),))
        self.module = reference.build(case.config, case.seed)
        self.tensors, self._skipped = stored_tensors(self.module, self.case.prompts(_FEW_WORDS)[0])
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self.tensors.items()}
        self.prefix = layer_prefix(self.shapes)
        self._traces: dict[tuple[int, int, int], tuple[list[int], Trace]] = {}
        self._scores: dict[str, Score] = {}
        self._placement = Placement(torch.float32, torch.device("cpu"), choose_backend("auto", torch.device("cpu")))

    @property
    def filled(self) -> dict[str, Any]:
        """The text model's config, as the reference completes it."""
        config: Any = getattr(self.module, "config", None)
        config = config.get_text_config() if hasattr(config, "get_text_config") else config
        return dict(getattr(config, "__dict__", self.config))

    @cached_property
    def modules(self) -> list[StoredModule]:
        return stored_modules(self.module, self.tensors, self.prefix)

    def score(self, tree: Map, library: SpecLibrary) -> Score:
        """Place any tensors that the candidate does not name yet. If all then fit, run it and compare."""
        tree = with_skips(tree, self._skipped)
        try:
            blueprint = assemble(as_spec(tree), self.config, "config.json")
            bound = repr((blueprint.ends, blueprint.layers, blueprint.planner.weights))
            if bound in self._scores:  # many edits change nothing for this config
                return replace(self._scores[bound], tree=tree)
            fit = measure_fit(blueprint, self.shapes)
            placed = tree
            for _ in range(2):  # a new name may take the place of a whole group, whose others are then placed again
                named = place(placed, blueprint, fit, self.shapes, self.prefix, library)
                if named is placed:
                    break
                placed = named
                blueprint = assemble(as_spec(named), self.config, "config.json")
                fit = measure_fit(blueprint, self.shapes)
            unplaced = sorted({split(name, self.prefix)[0] for name in fit.unplaced})
            problems = fit.problems(self.prefix)
            part = next((str(p.place.path[0]) for p in fit.unfilled if p.place.block and p.place.path), None)
            words = fit.words(self.prefix)
            misplaced = Score(MISPLACED + problems, placed, part, unplaced, None, words, frozenset(fit.unplaced))
            score = misplaced if problems else self._run(blueprint, placed)
        except ResourceError:  # no candidate would run
            raise
        except Exception as error:  # edits are blind and are not validated, so some make nonsense
            return Score(UNBUILT, tree, unmatched_words=frozenset(["layer", *re.findall("[a-z]+", str(error))]))
        if placed is tree:
            self._scores[bound] = score
        return score

    def agrees(self, tree: Map, library: SpecLibrary) -> bool:
        """Whether the candidate agrees as it stands, with no tensor still to place."""
        score = self.score(tree, library)
        return score.cost == 0 and score.tree is tree

    def _run(self, blueprint: Blueprint, tree: Map) -> Score:
        sizes = blueprint.decoder.vocabulary, len(blueprint.layers), blueprint.scope.size("hidden_size")
        if sizes not in self._traces:
            tokens = self.case.prompts(sizes[0])[0]
            self._traces[sizes] = tokens, trace(self.module, tokens, *sizes[1:])
        tokens, theirs = self._traces[sizes]
        tensors = TensorDict(self.tensors, "the reference")
        runner, span = standalone_runner(blueprint.decoder, self._placement, tokens)
        transfer(blueprint.plan(tensors), tensors, lambda count: None)
        ours = runner.run([span], EveryTap())
        assert ours.logits is not None
        if largest_error(ours.logits, theirs.logits) <= FLOAT32_BOUND:
            return Score(0.0, tree)
        unmatched, first, error = _progress(theirs, ours.taps, ours.logits)
        block = None if first.layer is None else at(blueprint.layers[first.layer], (first.part, "block"))
        return Score(1 + unmatched + error / (1 + error), tree, first.part, layer=first.layer, block=block)


def _progress(theirs: Trace, taps: Mapping[Tap, Tensor], logits: Tensor) -> tuple[int, Tap, float]:
    """How many of the reference's values no tap equals, and the first tap that equals none, with its error.

    The first token is counted again by itself. It attends to itself alone, so it shows an edit to be
    right while positions, masks or scores are still wrong.
    """
    unmatched = 0
    errors = dict[Tap, float]()
    for layer, values in theirs.within.items():
        own = [tap for tap in taps if tap.layer == layer or (layer is not None and tap.part in ("embedding", "output"))]
        own = [tap for tap in own if values and taps[tap].shape == values[0].shape]
        if own:
            stacked = torch.stack(values)
            ours = torch.stack([taps[tap] for tap in own])
            distance = _distances(ours.flatten(1), stacked.flatten(1))
            first_token = _distances(ours[:, 0], stacked[:, 0])
            if layer is not None:  # a bare embedding would count against its own scale
                unmatched += sum(int((each.min(0).values > FLOAT32_BOUND).sum()) for each in (distance, first_token))
            errors |= {tap: float(row.min()) for tap, row in zip(own, distance, strict=True) if tap.layer == layer}
    for known in (theirs.exact, theirs.streams):
        alike = [tap for tap in taps if tap in known and taps[tap].shape == known[tap].shape]
        errors |= {tap: largest_error(taps[tap], known[tap]) for tap in alike}
    wrong = [tap for tap in taps if errors.get(tap, 0.0) > FLOAT32_BOUND]
    unmatched += sum(tap.layer is None or tap.part == "output" for tap in wrong)
    if not wrong:
        return unmatched, HEAD, min(largest_error(logits, theirs.logits), 1e3)
    # A slight error, such as an epsilon's, would hide the edits that mend a gross one after it.
    first = next((tap for tap in wrong if errors[tap] > _GROSS * errors[wrong[0]]), wrong[0])
    return unmatched, first, min(errors[first], 1e3)


def _distances(ours: Tensor, theirs: Tensor) -> Tensor:
    """[ours, theirs]: the distance between each pair of rows, as a fraction of the length of theirs."""
    distance = torch.cdist(ours, theirs, compute_mode="donot_use_mm_for_euclid_dist") / theirs.norm(dim=1)
    return distance.nan_to_num(1e3, 1e3)
