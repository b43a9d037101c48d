"""Giving a candidate a residual rule, where the reference has tensors that span several streams."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from specloom.blocks.catalog import block_names, find_block
from specloom.blocks.stack.residual import RESIDUAL, Residual
from specloom.errors import SpecloomError
from specloom.parity.synthesize.config.fitting import ConfigFitter
from specloom.parity.synthesize.modules.guesses import Guess, Guesser
from specloom.parity.synthesize.scoring import Scorer
from specloom.parity.synthesize.wording import likeness
from specloom.registry.language.editing import edited
from specloom.registry.language.tree import Map
from specloom.registry.validate.outline import keys_under


def with_residual_rules(fitter: ConfigFitter, scorer: Scorer, tree: Map, unplaced: frozenset[str]) -> Iterator[Map]:
    """The candidate under each rule of the catalog. A rule may have the only norms, so each also comes without them."""
    if not unplaced or RESIDUAL in tree:
        return
    guesser = Guesser.of(fitter, tree, scorer.filled)
    hidden = guesser.values.get("hidden_size", 0)
    lengths = {size for name in unplaced for size in scorer.shapes[name]}
    counts = [key for key in sorted(guesser.unread) if type(guesser.values.get(key)) is int and guesser.values[key] > 1]
    for key in counts:
        if guesser.values[key] * hidden not in lengths and likeness("streams", key) < 0.5:
            continue
        streams = Guess({"streams": f"${key}"}, {"streams": guesser.values[key]})
        for name, rule in _rules():
            node = guesser.completed(rule.options_type, streams, eager=True).node
            ruled = edited(tree, (RESIDUAL,), {"block": name, **node})
            for read in keys_under(node):
                ruled = fitter.declaring(ruled, read)
            bare = edited(ruled, ("final_norm",), False)
            for sublayer in tree["layer"]:
                bare = edited(bare, ("layer", sublayer, "norm"))
            with suppress(SpecloomError):
                yield from map(fitter.fit, (ruled, bare))


def _rules() -> Iterator[tuple[str, Any]]:
    for name in block_names():
        with suppress(SpecloomError):  # a package's block may fail to import
            if (block := find_block(name)) and issubclass(block, Residual):
                yield name, block
