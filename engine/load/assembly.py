"""From built stacks and a memory plan to an engine."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from specloom.blocks.stack.decoder import Decoder
from specloom.blocks.stack.mtp import MtpDecoder
from specloom.engine.core import Engine
from specloom.engine.execute.kv_cache import KVCache
from specloom.engine.execute.placement import Placement, in_units, out_of_memory
from specloom.engine.execute.runner import Runner
from specloom.engine.expert_streaming.streaming import install, set_prefetch
from specloom.engine.load.memory import MemoryPlan
from specloom.engine.load.options import EngineOptions
from specloom.engine.schedule.scheduler import Policy
from specloom.engine.speculate.proposers import MtpProposer, NgramProposer, Proposer
from specloom.engine.stepper import Stepper
from specloom.kernels.batch import Bounds


def assemble_engine(
    stacks: Sequence[Decoder],
    placement: Placement,
    settings: EngineOptions,
    plan: MemoryPlan,
    shared: Sequence[Decoder] = (),
    new_runner: Callable[[Decoder, Placement, Bounds], Runner] = Runner,
    new_cache: Callable[..., KVCache] = KVCache,
) -> Engine:
    """`stacks` are the main one and any draft. Each takes the weights of its twin in `shared`, or room for its own."""
    if plan.experts:
        install(stacks, plan.experts, placement)
    set_prefetch(stacks, settings.expert_prefetch)
    for index, stack in enumerate(stacks):
        if index < len(shared):
            stack.weights.share(shared[index].weights)
        else:  # a draft has no table of its own
            replace(placement, host_embedding=placement.host_embedding and not index).allocate_weights(stack)
    what = f"{in_units(plan.cost.total(plan.bounds))} of cache"
    with out_of_memory(placement.device, what, "a smaller memory or max_context, or kv_dtype int8"):
        cache = new_cache(stacks, plan.bounds, plan.page_dtype, placement.device)
    proposer: Proposer | None = NgramProposer(settings.speculate) if settings.speculate else None
    if isinstance(draft := stacks[-1], MtpDecoder):
        inputs = draft.join.allocate(plan.max_batch_tokens, placement.activation_dtype, placement.device)
        proposer = MtpProposer(settings.speculate, new_runner(draft, placement, plan.bounds), inputs)
    policy = Policy(
        plan.max_batch_tokens,
        recurrent=plan.cost.slot > 0,
        prefix_cache=settings.prefix_cache,
        lookahead=int(isinstance(proposer, MtpProposer)),
        thresholds=frozenset(length for stack in stacks for length in stack.cache_layout.thresholds),
    )
    return Engine(Stepper(new_runner(stacks[0], placement, plan.bounds), cache, policy, proposer))
