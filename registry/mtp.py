"""Building the multi-token prediction (MTP) stack that a spec declares under `draft`."""

from dataclasses import dataclass

from specloom.blocks.core.builder import whole
from specloom.blocks.stack.mtp import Join, MtpDecoder
from specloom.blocks.stack.residual import RESIDUAL
from specloom.errors import CheckpointError, ConfigError, SpecError
from specloom.registry.config.scope import Scope
from specloom.registry.factory import Blueprint, build_layers, build_residual
from specloom.registry.language.tree import locate, merge
from specloom.weights.mapping.names import WeightMap, alternatives
from specloom.weights.mapping.plan import LoadPlan, Planner
from specloom.weights.readers.converted import planner_for
from specloom.weights.readers.mlx_layout import is_from_mlx
from specloom.weights.tensors import Tensors


@dataclass(eq=False)
class MtpHead:
    decoder: MtpDecoder
    blueprint: Blueprint
    prefixes: tuple[str, ...]  # of the tensors that belong to it

    def plan(self, tensors: Tensors) -> LoadPlan | None:
        """None where the checkpoint has none of its tensors, as many fine-tunes do not."""
        if is_from_mlx(tensors):  # mlx-lm drops them, so there is no rule for how they would be stored
            return None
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


def build_mtp(main: Blueprint) -> MtpHead | None:
    spec = main.spec
    if not spec.schema.draft:
        return None
    scope = _scope(main)
    builder = main.builder.for_new_stack()
    weights = spec.names(main.format)
    names = merge(weights.only(["layer"]), weights["draft"])
    join = Join(builder)
    rule, builder = build_residual(scope, main.ends.get(RESIDUAL), builder)
    try:
        layers, bound_layers, layer_names = build_layers(scope, builder, names, rule)
    except ConfigError:  # the model has no layer of the draft's kind, and its config has no valid sizes for one
        return None
    merge_normalises = rule and not main.decoder.final_norm
    final_norm = None if merge_normalises else builder.norm("final_norm", whole(builder.hidden))
    if builder.cache_layout.slots or main.decoder.layer_inputs:
        where = spec.tree.where["draft"]
        raise SpecError(f"{where}: draft: its layers can have no recurrent state, and no inputs of their own.")
    ends = main.decoder
    decoder = MtpDecoder(
        builder.weights,
        builder.cache_layout,
        builder.context,
        ends.embedding,
        layers,
        final_norm,
        ends.head,
        residual=rule.block if rule else None,
        join=join,
    )

    outside = scope.bind(names.without("layer"), locate(names, ()))
    first = len(main.layers) if outside.pop("after_layers", False) else 0
    planner = Planner(builder.weights.parameters, WeightMap(outside, layer_names, ["*"], main.format, first))
    planner.require_names(f"{weights.where['draft']}: draft")
    prefixes = tuple(f"{prefix}.".replace("{layer}", str(first)) for prefix in alternatives(outside.get("prefix")))
    return MtpHead(decoder, Blueprint(scope, decoder, planner, main.ends, bound_layers, builder, main.format), prefixes)


def _scope(main: Blueprint) -> Scope:
    scope = main.scope
    node = main.spec.tree["draft"]
    changes = scope.bind(node["config"], node.where["config"]) if "config" in node else {}
    config = {**scope.inner, "num_hidden_layers": 1, **changes}
    if scope.inner is not scope.outer:
        config = {**scope.outer, str(scope.rules.section): config}
    return Scope(scope.spec, config, scope.origin)
