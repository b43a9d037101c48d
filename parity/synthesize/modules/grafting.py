"""Putting the block that fits a module into a candidate, in just the layers that have that module."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

from specloom.blocks.catalog import block_names, find_block
from specloom.blocks.stack.residual import Residual
from specloom.errors import SpecloomError
from specloom.parity.synthesize.config.fitting import ConfigFitter, as_spec, declare_keys_of
from specloom.parity.synthesize.library import BlockUse
from specloom.parity.synthesize.modules.block_fitting import BlockFitter, Fitted
from specloom.parity.synthesize.modules.guesses import Guess, Guesser
from specloom.parity.synthesize.modules.layer_kinds import LayerKinds
from specloom.parity.synthesize.modules.residuals import with_residual_rules
from specloom.parity.synthesize.placing import NAMES
from specloom.parity.synthesize.scoring import Scorer
from specloom.parity.synthesize.similarity import class_likeness
from specloom.parity.synthesize.stored_modules import StoredModule
from specloom.registry.config.scope import Scope, case_names, case_word
from specloom.registry.factory import Blueprint, assemble
from specloom.registry.language.editing import at, edited
from specloom.registry.language.tree import REMOVE, SUBLAYER_KEYS, KeyPath, Map, locate, plain
from specloom.registry.validate.outline import keys_under

USES_OF_A_BLOCK = 2  # in other specs, that are tried as starting points
CLIMBS = 6  # of the nearest starting points, whose options are then improved
GRAFTS = 3  # of those, for one module


@dataclass(frozen=True)
class _Match:
    fitted: Fitted
    use: BlockUse | None = None  # where it was copied from
    own: bool = False  # whether it grew from the candidate's own block


@dataclass
class Grafter:
    """For one counterexample."""

    fitter: ConfigFitter
    scorer: Scorer
    _matches: dict[StoredModule, list[_Match]] = field(default_factory=dict)

    def candidates(self, tree: Map, unplaced: frozenset[str]) -> Iterator[Map]:
        """For each module that has weights with no place, the candidate with a block that fits it better."""
        yield from with_residual_rules(self.fitter, self.scorer, tree, unplaced)
        for module in self.scorer.modules:
            left = module.stored & unplaced
            # A projection's bias is one edit away. A norm's is not, since it takes another kind of norm.
            if any(not name.endswith(".bias") or "norm" in name for name in left):
                with suppress(SpecloomError):
                    blueprint = assemble(as_spec(tree), self.scorer.config, "config.json")
                    for match in self._best_matches(module, tree, blueprint):
                        with suppress(SpecloomError):
                            yield self._grafted(tree, blueprint, module, match)

    def has_no_block(self, module: StoredModule) -> bool:
        """Whether every block was tried on the module, and none has its tensors."""
        return module in self._matches and all(match.fitted.cost for match in self._matches[module])

    def lacks_a_block(self, unplaced: frozenset[str]) -> bool:
        return any(module.stored & unplaced and self.has_no_block(module) for module in self._matches)

    @cached_property
    def _kinds(self) -> LayerKinds:
        layers_key = self.fitter.spelling("num_hidden_layers", Map()) or "num_hidden_layers"
        return LayerKinds(self.scorer.reference, self.fitter.fields, self.scorer.config, layers_key)

    def _best_matches(self, module: StoredModule, tree: Map, blueprint: Blueprint) -> list[_Match]:
        if module not in self._matches:
            guesser = Guesser.of(self.fitter, tree, self.scorer.filled, module.source)
            block_fitter = BlockFitter(module, guesser, blueprint.builder)
            starts = sorted(self._starts(block_fitter, tree, blueprint), key=lambda match: match.fitted.cost)
            found = list[_Match]()
            for start in _worth_improving(starts):
                fitting = [match.fitted.block for match in found if not match.fitted.cost]
                if len(fitting) == GRAFTS:
                    break
                if not fitting or not start.fitted.cost or start.fitted.block in fitting:
                    found.append(_Match(block_fitter.improved(start.fitted), start.use, start.own))
            found.sort(key=lambda match: (match.fitted.cost, not match.own))
            self._matches[module] = [match for match in found if match.fitted.cost == found[0].fitted.cost][:GRAFTS]
        return self._matches[module]

    def _starts(self, block_fitter: BlockFitter, tree: Map, blueprint: Blueprint) -> Iterator[_Match]:
        """The candidate's own block, blocks as other specs set them, and every block with its options guessed."""
        module = block_fitter.module
        layer = module.layers[0]
        own = Guess({}, {})
        if sublayer := self._sublayer_by_order(module, blueprint):
            node = _flattened(blueprint.scope, tree["layer"][sublayer], layer)
            own = self._bound(tree, _options_of(node), layer)
            yield _Match(block_fitter.start(node["block"], own), own=True)

        def resemblance(use: BlockUse) -> float:
            names = {name.rpartition(".")[2] for name in module.shapes}
            shared_names = len(names & use.tensor_names) / len(names | use.tensor_names)
            lacking = sum(not self.fitter.spelling(key, use.snippet.source.tree) for key in use.snippet.keys)
            return shared_names + 2 * class_likeness(module.source, use.snippet.source) - 0.05 * lacking

        for block in filter(_is_a_branch, block_names()):
            uses = sorted(self.fitter.library.blocks.get(block, ()), key=resemblance, reverse=True)
            for use in islice(uses, USES_OF_A_BLOCK):
                with suppress(SpecloomError):
                    declared = self.fitter.fit(edited(declare_keys_of(tree, use.snippet), ("layer", "_"), use.node))
                    options = self._bound(declared, _options_of(use.node), layer, borrowed=True)
                    yield _Match(block_fitter.start(block, options), use)
            yield _Match(block_fitter.start(block, _carried_over(own, block), eager=True))

    def _bound(self, tree: Map, node: Map, layer: int, borrowed: bool = False) -> Guess:
        """A block's options with their values. Those that cannot be worked out are left out, to be guessed.

        So is a borrowed option that only names a key which the reference lacks.
        """
        scope = Scope(as_spec(tree), self.scorer.config, "config.json")
        options = Guess({}, {})
        for name, option in node.items():
            keys = keys_under(option)
            if isinstance(option, Map) and option and "match" not in option:
                options.node[name], options.value[name] = self._bound(tree, option, layer, borrowed)
            elif not (borrowed and len(keys) == 1 and self._lacks(keys[0], tree)) and option != REMOVE:
                with suppress(SpecloomError), scope.in_layer(layer):
                    options.value[name] = plain(scope.bind(option, locate(tree, ())))
                    options.node[name] = plain(option)
        return options

    def _lacks(self, key: str, tree: Map) -> bool:
        computed = keys_under(at(tree, ("config", "derived", key)))
        return not (self.fitter.spelling(key, tree) or computed or key.startswith("rope_"))

    def _sublayer_by_order(self, module: StoredModule, blueprint: Blueprint) -> str | None:
        layer = module.layers[0]
        modules = [each for each in self.scorer.modules if layer in each.layers]
        sublayers = [name for name, node in blueprint.layers[layer].items() if node]
        if "match" in blueprint.spec.tree["layer"]:
            return None
        if len(modules) == len(sublayers):
            return sublayers[modules.index(module)]
        used = [p for p in blueprint.planner.parameters if p.place.layer == layer and p.place.block]
        named = (p for p in used for way in blueprint.planner.ways(p) if way.name in module.stored)
        return next((parameter.place.path[0] for parameter in named), None)

    def _sublayer_for(self, module: StoredModule, blueprint: Blueprint, block: str) -> str:
        """One that the candidate has, if its block is of the same sort. Otherwise the name for a new one."""
        row_wise = _is_row_wise(block)
        bound = blueprint.layers[module.layers[0]]
        alike = (name for name, node in bound.items() if node and _is_row_wise(node["block"]) == row_wise)
        return self._sublayer_by_order(module, blueprint) or next(alike, "ffn" if row_wise else "mixer")

    def _grafted(self, tree: Map, blueprint: Blueprint, module: StoredModule, match: _Match) -> Map:
        block = match.fitted.block
        sublayer = self._sublayer_for(module, blueprint, block)
        node = {"block": block, **match.fitted.options.node}
        if match.use:
            tree = declare_keys_of(tree, match.use.snippet)
            tree = self.fitter.with_related_draws(tree, match.use.snippet.source)
        for key in keys_under(node):
            tree = self.fitter.declaring(tree, key)
        if sublayer not in tree["layer"]:
            if len(module.layers) < len(blueprint.layers):
                tree, node = self._only_where_it_is(tree, module, node, None)
            tree = edited(tree, ("layer", sublayer), {"norm": "before", **node})
        else:
            tree = self._with_block(tree, blueprint, module, sublayer, node, match.own)
        if self._is_whole_layer(module):
            for other in tree["layer"].keys() - {sublayer}:
                tree = edited(edited(tree, ("layer", other)), (*NAMES, "layer", other))
        names = (*NAMES, "layer", sublayer, block)
        replaced = at(blueprint.layers[module.layers[0]], (sublayer, "block"))
        if replaced != block and at(tree, names) is None:
            tree = edited(tree, names, (match.use and match.use.names) or {"prefix": module.name})
        return self.fitter.fit(tree)

    def _is_whole_layer(self, module: StoredModule) -> bool:
        """Whether its layer has no matrix outside it."""
        stem = f"{self.scorer.prefix}{module.layers[0]}."
        matrices = {name for name, shape in self.scorer.shapes.items() if name.startswith(stem) and len(shape) > 1}
        return matrices <= module.stored and len(self.scorer.modules) == 1

    def _with_block(
        self, tree: Map, blueprint: Blueprint, module: StoredModule, sublayer: str, node: dict[str, Any], own: bool
    ) -> Map:
        scope = blueprint.scope
        paths = [_case_of_block(scope, tree, sublayer, layer) for layer in range(len(blueprint.layers))]
        path = paths[module.layers[0]]
        old = at(tree, path) or Map()
        shared_with_others = any(each == path and layer not in module.layers for layer, each in enumerate(paths))
        flat = _flattened(scope, tree["layer"][sublayer], module.layers[0])
        if flat.get("block") != node["block"] and not _chooses_a_block(tree["layer"][sublayer]):
            # The old block may suit layers of a kind that this example is too short to have.
            shared_with_others = shared_with_others or self._kinds.is_in_some_only(module)
        if not shared_with_others and own and flat.get("block") == node["block"]:
            for name, option in node.items():
                if option != plain(flat.get(name)):
                    tree = edited(tree, (*path, name), option)
            return tree

        # A case of the same block inherits the options around it, unless it removes them.
        around = old if shared_with_others else tree["layer"][sublayer]
        inherits = around.get("block") == node["block"] and (shared_with_others or len(path) > 2)
        if inherits:
            node = node | dict.fromkeys(around.without("match", "cases", *SUBLAYER_KEYS, *node), REMOVE)
        if not shared_with_others:
            return edited(tree, path, {**old.only(SUBLAYER_KEYS), **node})

        tree, choice = self._only_where_it_is(tree, module, node, old.only(("match", "cases")))
        return edited(tree, path, {**old.without("match", "cases"), **choice})

    def _only_where_it_is(
        self, tree: Map, module: StoredModule, node: dict[str, Any], rest: Map | None
    ) -> tuple[Map, dict[str, Any]]:
        """A `match` that gives `node` to the module's layers and `rest` to the others. The tree declares its keys."""
        cases: dict[str, Any]
        if listed := self._kinds.listed(module):
            test = f"${listed.key}[$layer]"
            cases = dict.fromkeys(listed.with_module, node) | dict.fromkeys(listed.without, rest)
        else:
            test = self._kinds.condition(module) or f"$layer in {list(module.layers)}"
            cases = {"true": node, "false": rest}
        for key in keys_under(test):
            tree = self.fitter.declaring(tree, key)
        return tree, {"match": test, "cases": cases}


def _worth_improving(starts: list[_Match]) -> list[_Match]:
    """A block whose sizes were guessed wrong starts far behind one that has few tensors, so each gets its turn."""
    best = {match.fitted.block: match for match in reversed(starts)}
    return [match for rank, match in enumerate(starts) if rank < CLIMBS or best[match.fitted.block] is match]


def _carried_over(options: Guess, block: str) -> Guess:
    """The groups of one block's options that another requires too, such as `rope`."""
    found = find_block(block)
    fields = found.options_type.model_fields if found else {}
    names = [name for name, field in fields.items() if field.is_required() and isinstance(options.node.get(name), dict)]
    return Guess({name: options.node[name] for name in names}, {name: options.value[name] for name in names})


def _options_of(sublayer: Map) -> Map:
    return sublayer.without("block", *SUBLAYER_KEYS)


def _is_a_branch(block: str) -> bool:
    with suppress(SpecloomError):  # a package's block may fail to import
        found = find_block(block)
        return bool(found and not issubclass(found, Residual))
    return False


def _is_row_wise(block: str) -> bool:
    found = find_block(block)
    return bool(found and found.row_wise)


def _flattened(scope: Scope, node: Map, layer: int) -> Map:
    """A sublayer with the cases that one layer takes merged in, and its expressions as they are."""
    with scope.in_layer(layer):
        while "match" in node:
            node = scope.choose(node) or Map()
    return node


def _chooses_a_block(node: Map) -> bool:
    cases = node.get("cases", {}).values()
    return any(isinstance(case, Map) and ("block" in case or _chooses_a_block(case)) for case in cases)


def _case_of_block(scope: Scope, tree: Map, sublayer: str, layer: int) -> KeyPath:
    """The path of the node that decides one layer's block. Cases that only vary its options lie below that."""
    path: KeyPath = ("layer", sublayer)
    node = at(tree, path)
    while _chooses_a_block(node):
        with scope.in_layer(layer):
            value = scope.bind(node["match"], locate(tree, ()))
        keys = {name: key for key in node["cases"] for name in case_names(key)}
        word = case_word(bool(value) if keys.keys() <= {"true", "false"} else value)
        path = (*path, "cases", keys.get(word) or keys.get("else") or word)
        node = at(tree, path) or Map()
    return path
