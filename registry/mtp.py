"""Building the draft stack that a spec declares."""

from dataclasses import dataclass, replace

from specloom.blocks.core.builder import whole
from specloom.blocks.core.parameters import Inventory
from specloom.blocks.stack.mtp import DraftDecoder, Join
from specloom.errors import CheckpointError, ConfigError, SpecError
from specloom.registry.config.scope import Scope
from specloom.registry.factory import Blueprint, build_layers
from specloom.registry.language.tree import locate, merge
from specloom.weights.mapping.names import WeightMap, alternatives
from specloom.weights.mapping.plan import LoadPlan, Planner
from specloom.weights.readers.converted import planner_for
from specloom.weights.tensors import Tensors


@dataclass(eq=False)
class MtpHead:
    decoder: DraftDecoder
    blueprint: Blueprint
    prefixes: tuple[str, ...]  # of the tensors that belong to it

    def plan(self, tensors: Tensors) -> LoadPlan | None:
        """None where the checkpoint has none of its tensors, as many fine-tunes do not."""
        planner = planner_for(tensors, self.decoder, self.blueprint.planner)
        names = (way.name for parameter in planner.parameters for way in planner.ways(parameter))
        if not any(name in tensors.stored for name in names):
            return None
        plan = self.blueprint.plan(tensors)
        for name in (name for name in plan.skipped if name.startswith(self.prefixes)):
            raise CheckpointError(
                f"{tensors.stored[name].file}: no part of the draft head uses {name}. Load it without speculate."
            )
        return plan


def build_draft(main: Blueprint) -> MtpHead | None:
    spec = main.spec
    if not spec.schema.draft:
        return None
    scope = _scope(main)
    site = replace(main.site, inventory=Inventory())
    weights = spec.names(main.format)
    names = merge(weights.only(["layer"]), weights["draft"])
    join = Join(site)
    try:
        layers, bound_layers, layer_names = build_layers(scope, site, names)
    except ConfigError:  # the model has no layer of the draft's kind, and its config has no valid sizes for one
        return None
    final_norm = site.norm("final_norm", whole(site.hidden))
    if site.inventory.slots or main.decoder.layer_inputs:
        where = spec.tree.where["draft"]
        raise SpecError(f"{where}: draft: its layers can have no recurrent state, and no inputs of their own.")
    ends = main.decoder
    decoder = DraftDecoder(site.inventory, site.context, ends.embedding, layers, final_norm, ends.head, join=join)

    outside = scope.bind(names.without("layer"), locate(names, ()))
    first = len(main.layers) if outside.pop("after_layers", False) else 0
    planner = Planner(site.inventory.parameters, WeightMap(outside, layer_names, ["*"], main.format, first))
    planner.require_names(f"{weights.where['draft']}: draft")
    prefixes = tuple(f"{prefix}.".replace("{layer}", str(first)) for prefix in alternatives(outside.get("prefix")))
    return MtpHead(decoder, Blueprint(scope, decoder, planner, main.ends, bound_layers, site, main.format), prefixes)


def _scope(main: Blueprint) -> Scope:
    scope = main.scope
    node = main.spec.tree["draft"]
    changes = scope.bind(node["config"], node.where["config"]) if "config" in node else {}
    config = {**scope.inner, "num_hidden_layers": 1, **changes}
    if scope.inner is not scope.outer:
        config = {**scope.outer, str(scope.rules.section): config}
    return Scope(scope.spec, config, scope.origin)
