"""Whether a model can be split among so many ranks, and the first one's shard of it. No process is started here."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from specloom.blocks.core.parameters import Axis, Parameter
from specloom.blocks.core.sharding import divides, run_of
from specloom.blocks.stack.decoder import Decoder
from specloom.blocks.stack.sublayer import Sublayer
from specloom.engine.execute.placement import Placement, available_memory
from specloom.engine.load.options import MAX_RANKS
from specloom.errors import ConfigError, RequestError
from specloom.kernels.collectives import Ranks
from specloom.kernels.schemes import Scheme
from specloom.registry.factory import Blueprint


def first_shard(whole: Blueprint, ranks: int) -> Blueprint:
    if ranks == 1:
        return whole
    require_splittable(whole, [whole.decoder], ranks)
    return whole.again(Ranks(0, ranks))


def require_splittable(blueprint: Blueprint, stacks: Sequence[Decoder], ranks: int) -> None:
    """By the sizes, and by the storage that has been chosen so far."""
    if ranks == 1:
        return
    for sublayer in (sublayer for sublayer in _sublayers(stacks) if not sublayer.block.declares_split):
        raise RequestError(
            f'tensor_parallel is {ranks}, but the block "{sublayer.options.block}" does not declare how it splits. '
            "Run the model on one rank."
        )
    cuts: dict[tuple[Axis, str, Scheme | None], Parameter] = {}
    for parameter in (parameter for stack in stacks for parameter in stack.weights.parameters):
        for axis in (axis for axis in parameter.axes if axis.split):
            cuts.setdefault((axis, str(axis.split), parameter.scheme if axis is parameter.columns else None), parameter)
    for (axis, _, scheme), parameter in sorted(cuts.items(), key=lambda cut: cut[0][2] is not None):
        if _allows(axis, scheme, ranks):
            continue
        counts = [n for n in range(1, MAX_RANKS + 1) if all(_allows(a, s, n) for a, _, s in cuts)]
        alone = replace(parameter, rows=replace(axis, options=()), columns=None, stack=None)
        keys = blueprint.keys_behind([alone]) if parameter in blueprint.decoder.weights.parameters else set()
        fault = f"{axis.name} of {parameter.place or parameter.role} is {axis.count:,}, which"
        fault += f" {ranks} ranks cannot share"
        if scheme:
            fault = f"that cuts the {axis.size:,} columns of {parameter.place}.{parameter.role} inside a quantisation "
            fault += f"group of {scheme}"
        raise ConfigError(
            f"tensor_parallel is {ranks}, but {fault}{f' ({blueprint.scope.describe(keys)})' if keys else ''}. "
            f"The counts that would work: {', '.join(map(str, counts))}.",
            keys,
        )


def unsplit_notices(stacks: Sequence[Decoder], ranks: int) -> list[str]:
    names = sorted({sublayer.options.block for sublayer in _sublayers(stacks) if ranks > 1 and not sublayer.partial})
    return [f"This model's {name} blocks are not split, so every rank holds and computes them whole." for name in names]


def per_rank(placement: Placement, ranks: int) -> Placement:
    """With the memory that each rank would have, were they all on this machine."""
    if ranks == 1 or placement.device.type == "meta":
        return placement
    return replace(placement, room=available_memory(placement.device, ranks))


def _allows(axis: Axis, scheme: Scheme | None, ranks: int) -> bool:
    runs = (run_of(axis, rank, ranks) for rank in range(ranks))
    return divides(axis, ranks) and (not scheme or all(scheme.cuts_at(run.start, len(run)) for run in runs))


def _sublayers(stacks: Sequence[Decoder]) -> Iterator[Sublayer]:
    return (sublayer for stack in stacks for layer in stack.layers for group in layer.groups for sublayer in group)
