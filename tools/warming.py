"""Compiling a GPU's kernels and capturing its graphs ahead of time, so that no request waits for them."""

from specloom.engine.execute.cuda_graphs import BUCKETS
from specloom.engine.model import Model, engine_of, inputs_of
from specloom.engine.sampling.sampler import SamplingOptions
from specloom.engine.schedule.scheduler import MAX_SEQUENCES


def warm_up(model: Model) -> None:
    """Runs prompts of several lengths, and then a batch that shrinks through every size of graph."""
    engine = engine_of(model)
    inputs = inputs_of(model)
    if engine.runner.capturer is None or not inputs.has_head:
        return

    def run(requests: list[tuple[int, int]]) -> None:
        """Each is the length of a prompt and of its answer."""
        jobs = [
            inputs.generation([0] * prompt, SamplingOptions(max_new_tokens=answer, temperature=1, ignore_eos=True))
            for prompt, answer in requests
            if prompt + answer <= inputs.context
        ]
        for job in jobs:
            job.sequence.cacheable = False
        engine.run(jobs)

    chunk = engine.stepper.scheduler.policy.max_batch_tokens
    for length in (9, 100, chunk + 1):
        run([(length, 1)])
    # Each step leaves the next smaller bucket of sequences.
    places = range(min(chunk, engine.runner.bounds.slots, MAX_SEQUENCES))
    run([(1, sum(size > place for size in BUCKETS if size < 2 * len(places))) for place in places])
