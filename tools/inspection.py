"""What can be said of a model without loading its weights."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import torch

from specloom.blocks.stack.decoder import Decoder
from specloom.engine.execute.placement import Placement, choose_backend, choose_device, choose_dtype, dtype_name
from specloom.engine.load import tying
from specloom.engine.load.assembly import allocate
from specloom.engine.load.dtypes import declared_dtype, stored_dtype
from specloom.engine.load.memory import plan_memory, shortfall
from specloom.engine.load.options import LoadOptions
from specloom.engine.load.sharding import first_shard, per_rank, require_splittable, unsplit_notices
from specloom.engine.load.source import Source
from specloom.engine.load.tables import tables_notice
from specloom.engine.schedule.cache_manager import longest_sequence, pages_at_once
from specloom.engine.schedule.scheduler import MAX_SEQUENCES
from specloom.kernels.backend import HostOp
from specloom.kernels.batch import PAGE_SIZE, Shape
from specloom.kernels.collectives import Exchange
from specloom.registry.costs import active_parameters, flops_per_token
from specloom.registry.factory import Blueprint
from specloom.registry.mtp import build_mtp
from specloom.registry.untying import untied
from specloom.weights.quantize.precision import Precision, bytes_by_role, choose_storage
from specloom.weights.readers.quantized.expected import expect_storage


@dataclass(frozen=True)
class Inspection:
    model_type: str
    spec: str
    parameters: int
    active_parameters: int  # without the experts that a token does not choose
    flops_per_token: int  # in matmuls with weights, so whatever the context
    dtype: str
    quantization: str | None  # the format that the config names
    context: int
    blocks: dict[str, int]
    download_bytes: int | None  # None where neither this machine nor the hub can say
    tensor_parallel: int  # the sizes below are those of the largest of so many ranks
    weight_bytes: int
    storage: dict[str, dict[str, int]]  # bytes, by role and then by format
    notices: list[str]  # what loading would say of that
    expert_cache: dict[str, Any] | None  # where experts would be streamed, and so are not among the weights
    bytes_per_token: int  # in the layers that keep every token of the context
    window_bytes: int  # that one sequence holds at most, in the layers that keep only a window
    bytes_per_sequence: int  # whatever its length
    bytes_at_context: int  # all that one sequence of the whole context holds
    kv_cache_bytes: int  # reserved for the pages of all sequences
    state_bytes: int  # reserved for the recurrent state of all sequences
    process_bytes: int  # left for the rest of the process, where experts are streamed within a given budget
    workspace_bytes: int
    max_batch_tokens: int
    memory: int
    longest_sequence: int  # that the memory holds
    sequences: int  # that can run at once
    shortfall: str | None  # why the model would not load
    drafter: str | None
    tensors: dict[str, int] | None  # None where there are no weights on this machine to check
    operations: dict[str, list[str]]  # by backend, with the reason where one was declined


def inspect(
    source: Source, blueprint: Blueprint, dtype: Any, device: Any, backend: str, quantize: Any = None, **options: Any
) -> Inspection:
    settings = LoadOptions.of(options)
    precision = Precision.of(quantize)
    ranks = settings.tensor_parallel
    blueprint = first_shard(blueprint, ranks)
    tensors = None
    plans = []
    counts = None
    notices = []
    found = source.preview(blueprint)
    if found and source.has_weights() and tying.head_differs(blueprint, *found):
        notices.append(tying.notice(source))
        blueprint = untied(blueprint)
        found = found[0], blueprint.plan(found[0])
    draft = build_mtp(blueprint) if settings.speculate else None
    if found:
        tensors, plan = found
        extra = draft.plan(tensors) if draft else None
        draft, drafted = (draft, len(extra.fills)) if extra else (None, 0)
        plans = [plan, extra] if extra else [plan]
        counts = {"used": len(plan.fills) + len(plan.copies) + drafted, "skipped": len(plan.skipped) - drafted}
        settings = settings.for_tensors(plans, tensors)
    else:
        for each in (blueprint, draft.blueprint) if draft else (blueprint,):
            expect_storage(blueprint.quantization, each.planner)
    where = choose_device(device, backend)
    stored = stored_dtype(tensors, plans[0]) if tensors else torch.bfloat16 if source.quantized else torch.float32
    chosen = choose_dtype(dtype) or declared_dtype(blueprint) or stored
    placement = settings.placed(
        per_rank(Placement(chosen, where, choose_backend(backend, where)), ranks), blueprint.decoder
    )
    stacks = [blueprint.decoder, *([draft.decoder] if draft else [])]
    notices += choose_storage(precision, stacks, plans, tensors) + unsplit_notices(stacks, ranks)
    require_splittable(blueprint, stacks, ranks)
    memory = plan_memory(stacks, placement, settings)
    if memory.tables:
        notices.append(tables_notice(memory.tables))
    cost = memory.cost
    context = memory.bounds.positions
    held = {group: size * pages_at_once(group, context) for group, size in cost.pages.items()}
    windows = [group for group in held if group is not None and group < context]
    return Inspection(
        model_type=blueprint.model_type,
        spec=str(blueprint.spec.path),
        parameters=blueprint.decoder.weights.num_parameters,
        active_parameters=active_parameters(blueprint),
        flops_per_token=flops_per_token(blueprint),
        dtype=dtype_name(chosen),
        quantization=blueprint.quantization.name if blueprint.quantization else None,
        context=context,
        blocks=dict(Counter(node["block"] for layer in blueprint.layers for node in layer.values() if node)),
        download_bytes=source.checkpoint.download_bytes() if source.checkpoint else None,
        tensor_parallel=ranks,
        weight_bytes=memory.weights,
        storage=bytes_by_role(stacks, chosen),
        notices=notices,
        expert_cache=memory.experts.summary() if memory.experts else None,
        bytes_per_token=sum(size for group, size in cost.pages.items() if group not in windows) // PAGE_SIZE,
        window_bytes=sum(held[group] for group in windows),
        bytes_per_sequence=cost.slot,
        bytes_at_context=cost.slot + sum(held.values()),
        kv_cache_bytes=sum(count * cost.pages[group] for group, count in memory.bounds.pages.items()),
        state_bytes=memory.bounds.slots * cost.slot,
        process_bytes=memory.reserve,
        workspace_bytes=memory.workspace,
        max_batch_tokens=memory.max_batch_tokens,
        memory=memory.budget,
        longest_sequence=longest_sequence(memory.bounds),
        sequences=min(MAX_SEQUENCES, memory.bounds.slots),
        shortfall=shortfall(memory, placement, settings),
        drafter="the draft head" if draft else "n-gram look-up" if settings.speculate else None,
        tensors=counts,
        operations=_operations(stacks, replace(placement, device=torch.device("meta"), host_embedding=False), settings),
    )


def _operations(stacks: list[Decoder], meta: Placement, settings: LoadOptions) -> dict[str, list[str]]:
    stepper = allocate(stacks, meta, settings, plan_memory(stacks, meta, settings))
    tracer, _, _ = stepper.runner.trace(Shape(tokens=1, sequences=1, outputs=1, table_width=1))
    operations: dict[str, set[str]] = {}
    for op in (op.inner if isinstance(op, HostOp) else op for op in tracer.ops if not isinstance(op, Exchange)):
        reason = meta.backend.declines(op)
        runner, name = ("reference", f"{op.name} ({reason})") if reason else (meta.backend.name, op.name)
        operations.setdefault(runner, set()).add(name)
    return {runner: sorted(names) for runner, names in operations.items()}
