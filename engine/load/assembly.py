"""Allocating the weights and the KV cache as the memory plan says, and putting together what runs a step."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from specloom.blocks.stack.decoder import Decoder
from specloom.blocks.stack.mtp import MtpDecoder
from specloom.engine.execute.kv_cache import KVCache
from specloom.engine.execute.placement import Placement, in_units, out_of_memory
from specloom.engine.execute.runner import Runner
from specloom.engine.expert_streaming.streaming import install, set_prefetch
from specloom.engine.load.memory import MemoryPlan, reserve_workspace
from specloom.engine.load.options import LoadOptions
from specloom.engine.load.tables import leave_tables_on_disk
from specloom.engine.schedule.scheduler import Policy
from specloom.engine.speculate.proposers import MtpProposer, NgramProposer, Proposer
from specloom.engine.stepper import Stepper


def allocate(
    stacks: Sequence[Decoder],
    placement: Placement,
    options: LoadOptions,
    plan: MemoryPlan,
    shared: Sequence[Decoder] = (),
    new_runner: Callable[..., Runner] = Runner,
    new_cache: Callable[..., KVCache] = KVCache,
) -> Stepper:
    """Gives every handle of the stacks its storage. A stack that has a twin in `shared` takes that one's weights."""
    if plan.tables:
        leave_tables_on_disk(stacks)
    if plan.experts:
        install(stacks, plan.experts, placement)
    set_prefetch(stacks, options.expert_prefetch)
    for index, stack in enumerate(stacks):
        if index < len(shared):
            stack.weights.share(shared[index].weights)
        elif isinstance(stack, MtpDecoder):  # it has no embedding table of its own
            replace(placement, host_embedding=False).allocate_weights(stack)
        else:
            placement.allocate_weights(stack)
    what = f"{in_units(plan.cost.total(plan.bounds))} of cache"
    with out_of_memory(placement.device, what, "a smaller memory or max_context, or kv_dtype int8"):
        cache = new_cache(stacks, plan.bounds, plan.page_dtype, placement.device)
    runner = new_runner(stacks[0], placement, plan.bounds)
    runners = [runner]
    proposer: Proposer | None = None
    if isinstance(mtp := stacks[-1], MtpDecoder):
        inputs = mtp.join.allocate(plan.max_batch_tokens, placement.activation_dtype, placement.device)
        runners.append(new_runner(mtp, placement, plan.bounds, runner.heartbeat))
        proposer = MtpProposer(options.speculate, runners[-1], inputs)
    elif options.speculate:
        proposer = NgramProposer(options.speculate)
    if placement.device.type != "meta":
        for each in runners:
            reserve_workspace(each, stacks, plan.max_batch_tokens)
    policy = Policy(
        plan.max_batch_tokens,
        recurrent=plan.cost.slot > 0,
        prefix_cache=options.prefix_cache,
        lookahead=int(isinstance(proposer, MtpProposer)),
        thresholds=frozenset(length for stack in stacks for length in stack.cache_layout.thresholds),
    )
    return Stepper(runner, cache, policy, proposer)
