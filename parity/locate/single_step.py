"""Running one sequence in one step, with no engine around it."""

from collections.abc import Container

from specloom.blocks.stack.decoder import Decoder, Tap
from specloom.engine.execute.kv_cache import KVCache
from specloom.engine.execute.placement import Placement
from specloom.engine.execute.runner import Runner
from specloom.engine.schedule.prefix_cache import pages_for
from specloom.kernels.batch import Bounds, Shape, Span
from specloom.kernels.tracer import Tracer


def standalone_runner(decoder: Decoder, placement: Placement, tokens: list[int]) -> tuple[Runner, Span]:
    """A runner with a KV cache for just these tokens. The decoder's weights are allocated, but not filled."""
    pages = {group: range(pages_for(len(tokens))) for _, group in decoder.cache_layout.pages}
    bounds = Bounds(decoder.vocabulary, len(tokens), {group: len(own) for group, own in pages.items()}, 1)
    placement.allocate_weights(decoder)
    KVCache([decoder], bounds, placement.dtype, placement.device)
    return Runner(decoder, placement, bounds), Span(tokens, 0, len(tokens), pages, outputs=len(tokens))


def trace_sequence(runner: Runner, tokens: list[int], taps: Container[Tap] = ()) -> Tracer:
    """The operations of one forward pass over `tokens`, ready to run.

    The runner's model must be idle, since they overwrite the first pages of its KV cache.
    """
    pages = dict.fromkeys(runner.bounds.pages, range(pages_for(len(tokens))))
    span = Span(tokens, 0, len(tokens), pages, outputs=len(tokens))  # or the last layer would run one row alone
    step, _, _ = runner.trace(Shape.of([span]), taps)
    step.batch.fill([span])
    return step
