"""Refusing a model that cannot fit, before its weights are downloaded or their files are opened."""

from specloom.engine.execute.placement import Placement, available_memory
from specloom.engine.load.memory import require_memory, weight_bytes
from specloom.engine.load.options import LoadOptions
from specloom.engine.load.sharding import per_rank, require_splittable
from specloom.engine.load.source import Source
from specloom.registry.factory import Blueprint
from specloom.weights.quantize.precision import choose_storage
from specloom.weights.readers.quantized.expected import expect_storage


def check_before_download(
    source: Source, blueprint: Blueprint, placement: Placement, options: LoadOptions, dtype_known: bool
) -> None:
    """It goes by what the config, or a header, says of the weights. Where that is unclear, it takes them as small."""
    free = available_memory(placement.device)
    too_large = not source.quantized and weight_bytes([blueprint.decoder], placement) > free
    needs_download = source.checkpoint is not None and not source.has_weights()
    if not (too_large or needs_download):
        return
    scratch = blueprint.again()  # choosing the storage changes the blocks, and this choice is only a guess
    stacks = [scratch.decoder]
    if source.quantized and (preview := source.preview(scratch)):
        tensors, plan = preview
        choose_storage(options.precision, stacks, [plan], tensors)
    elif source.quantized and not scratch.quantization:
        return
    else:
        expect_storage(scratch.quantization, scratch.planner)
        choose_storage(options.precision, stacks)
    require_splittable(scratch, stacks, options.tensor_parallel)
    if dtype_known or weight_bytes(stacks, placement) > free:
        require_memory(stacks, per_rank(placement, options.tensor_parallel), options)
