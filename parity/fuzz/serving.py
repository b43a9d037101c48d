"""Checking that scheduling changes no answer: requests run under a random schedule, and each is also run alone."""

import random
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from specloom.blocks.stack.decoder import Tap
from specloom.engine.jobs import Completion, Generation
from specloom.engine.loader import load
from specloom.engine.model import Model, engine_of, inputs_of, loaded_of
from specloom.engine.sampling.sampler import SamplingOptions
from specloom.engine.schedule.cache_manager import pages_at_once
from specloom.engine.schedule.prefix_cache import pages_for
from specloom.engine.schedule.scheduler import Scheduler
from specloom.engine.speculate.proposers import Progress, Proposer
from specloom.parity.bounds import FLOAT32_BOUND, ROUTER_TIE
from specloom.parity.fuzz.routing import closest_choices
from specloom.registry.spec import SpecLike

MAX_LENGTH = 72  # tokens
REQUESTS = 6
MAX_STEPS = 5000  # far more than any schedule here needs


class ServingMismatch(AssertionError):
    pass


class ScheduleDriver:
    """Drives a second engine over `cold`'s weights, step by step, with room for one long sequence and little else.

    `cold` has no prefix cache and no speculation, and runs each request alone. `split` is the same model on several
    ranks, whose weights the engine then takes instead.
    """

    def __init__(
        self, cold: Model, spare_pages: int, slots: int, seed: int, split: Model | None = None, **options: Any
    ) -> None:
        self.cold = cold
        self.model = load(split or cold, **options)
        self.engine = engine_of(self.model)
        self._holding = ExitStack()  # for as long as the driver lives
        self._step = self._holding.enter_context(self.engine.held())
        bounds = self.engine.runner.bounds
        self.longest = min(MAX_LENGTH, bounds.positions)
        pages = {g: min(n, pages_at_once(g, self.longest) + spare_pages) for g, n in bounds.pages.items()}
        stepper = self.engine.stepper
        stepper.scheduler = Scheduler(replace(bounds, pages=pages, slots=slots), stepper.scheduler.policy)
        for stack in loaded_of(self.model).stacks:
            for array in stack.cache_layout.arrays:
                if array.data.is_floating_point():  # so that reading what was never written shows
                    array.data[: max(slots, pages_for(MAX_LENGTH) + spare_pages)] = float("nan")
        self.expected: dict[Generation, tuple[list[int], Completion]] = {}  # of the requests in progress
        if stepper.proposer:
            stepper.proposer = _OracleProposer(stepper.proposer, self.expected, options["speculate"], seed)
        self.histories: list[list[int]] = []  # prompts with their answers, for later prompts to repeat
        self.cached_tokens = 0
        self.near_ties = 0

    def submit(self, prompt: list[int], count: int) -> None:
        prompt = prompt[: self.longest - 1]
        options = SamplingOptions(max_new_tokens=min(count, self.longest - len(prompt)), ignore_eos=True, logprobs=2)
        alone = inputs_of(self.cold).generation(prompt, options)
        engine_of(self.cold).run([alone])
        job = inputs_of(self.model).generation(prompt, options)
        answer = Completion.of(alone.pieces)
        self.expected[job] = prompt, answer
        self.histories += [prompt, prompt + answer.token_ids]
        self.engine.submit([job])

    def cancel(self, job: Generation) -> None:
        self._check(job)
        self.engine.cancel([job])

    def step(self) -> None:
        self._step()
        for job in [job for job in self.expected if job.done]:
            self._check(job)

    def finish(self) -> None:
        for _ in range(MAX_STEPS):
            if self.expected:
                self.step()
        if self.expected:
            raise ServingMismatch("a request never ends")
        self._step()  # it runs nothing, but follows every cancellation
        scheduler = self.engine.stepper.scheduler
        cache = scheduler.cache
        cache.prefixes.clear()
        if not scheduler.idle or any(pool.free < pool.size for pool in (cache.slots, *cache.pages.values())):
            raise ServingMismatch("a page or a slot was not returned")

    def _check(self, job: Generation) -> None:
        prompt, answer = self.expected.pop(job)
        if job.error:
            raise ServingMismatch(f"a request fails with {job.error!r}") from job.error
        self.cached_tokens += job.sequence.cached or 0
        found = [entry for piece in job.pieces for entry in piece.logprobs or ()]
        for index, (ours, alone) in enumerate(zip(found, answer.logprobs or (), strict=job.done)):
            # Where the tokens differ, this is how far from a tie they were.
            error = abs(alone.logprob - (ours.logprob if ours.token_id == alone.token_id else min(alone.top.values())))
            if error <= FLOAT32_BOUND and ours.token_id == alone.token_id:
                continue
            tokens = prompt + answer.token_ids[:index]
            rounding = error <= 2 * FLOAT32_BOUND * self.cold([tokens]).logits.abs().max()
            if rounding and ours.token_id == alone.token_id:
                continue
            if not rounding and closest_choices(self.cold, tokens).min() >= ROUTER_TIE:
                raise ServingMismatch(
                    f"after a prompt of {len(prompt)} tokens, {job.sequence.cached} of them cached, new token {index} "
                    f"is {ours.token_id} at {ours.logprob:.5f}, but alone {alone.token_id} at {alone.logprob:.5f}"
                )
            self.near_ties += 1
            return


class _OracleProposer:
    """Replaces most proposed tokens by the true answer's, since a random model's own proposals are never right."""

    def __init__(
        self, proposer: Proposer, expected: dict[Generation, tuple[list[int], Completion]], count: int, seed: int
    ) -> None:
        self._proposer = proposer
        self._expected = expected
        self._count = count
        self._random = random.Random(seed)
        self.taps = proposer.taps

    def propose(self, scheduler: Scheduler, batch: Sequence[Progress], taps: dict[Tap, Tensor]) -> None:
        self._proposer.propose(scheduler, batch, taps)
        answers = {job.sequence: prompt + answer.token_ids for job, (prompt, answer) in self._expected.items()}
        for sequence in (progress.sequence for progress in batch if progress.decoding):
            count = min(self._count, scheduler.draft_room(sequence))
            right = self._random.randint(0, self._count)
            truth = answers[sequence][len(sequence.tokens) :][:right]
            sequence.draft = [*truth, *sequence.draft[right:], *[0] * count][:count]


def serving_mismatch(
    folder: Path, spec: SpecLike | None, backend: str, seed: int, ranks: int = 1, allowed: Counter[str] | None = None
) -> str | None:
    """How batching, chunks, pre-emption, prefixes, speculation or ranks change an answer in float32, if they do."""
    draw = random.Random(seed)
    loaded = partial(load, folder, "float32", "auto" if backend == "triton" else "cpu", backend, spec)
    cold = loaded(prefix_cache=False)
    split = loaded(tensor_parallel=ranks) if ranks > 1 else None
    options = {"max_batch_tokens": draw.choice([3, 7, 16, 64]), "speculate": draw.choice([0, 1, 3])}
    driver = ScheduleDriver(cold, draw.choice([0, 3, 9]), draw.choice([2, 5, 12]), seed, split, **options)
    if driver.longest < 2:
        return None
    try:
        for _ in range(REQUESTS):
            shared = draw.choice(driver.histories or [[]])
            shared = shared[: draw.choice([len(shared), len(shared), draw.randint(0, len(shared))])]
            fresh = draw.choices(
                range(engine_of(cold).runner.bounds.vocabulary), k=draw.choice([0, 1, 5] if shared else [19])
            )
            driver.submit(shared + fresh, draw.randint(1, 7))
            for _ in range(draw.choice([0, 2, 12])):
                driver.step()
            if driver.expected and draw.random() < 0.2:
                driver.cancel(draw.choice(list(driver.expected)))
        driver.finish()
    except ServingMismatch as mismatch:
        return f"{mismatch} ({', '.join(f'{name}={value}' for name, value in options.items())})"
    if allowed is not None and driver.near_ties:
        allowed["a scheduled request was compared only up to a near-tie"] += driver.near_ties
    return None
