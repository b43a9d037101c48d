"""Timing prefill, decode, and many requests at once."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from specloom.engine.jobs import Job
from specloom.engine.model import Model, engine_of, inputs_of
from specloom.engine.sampling.sampler import SamplingOptions

Generate = Callable[[list[list[int]], int], object]  # (prompts, new tokens for each)


@dataclass
class Stopwatch:
    """Every call gets fresh random prompts, so that no cache can answer it."""

    generate: Generate
    vocabulary: int
    seed: int = 0

    def __post_init__(self) -> None:
        self._random = random.Random(self.seed)

    def prompts(self, count: int, tokens: int) -> list[list[int]]:
        return [self._random.choices(range(self.vocabulary), k=tokens) for _ in range(count)]

    def seconds(self, sequences: int, prompt_tokens: int, new_tokens: int) -> float:
        prompts = self.prompts(sequences, prompt_tokens)
        start = time.perf_counter()
        self.generate(prompts, new_tokens)
        return time.perf_counter() - start

    def prefill(self, tokens: int) -> float:
        """Tokens a second."""
        return tokens / self.seconds(1, tokens, 1)

    def decode(self, tokens: int, prompt_tokens: int = 32, sequences: int = 1) -> float:
        """Tokens a second, from the time of a whole call less that of a call for one token."""
        whole, first = (self.seconds(sequences, prompt_tokens, count) for count in (tokens + 1, 1))
        return sequences * tokens / max(whole - first, whole / (tokens + 1))


def median_of(repeats: int, measure: Callable[[], float]) -> float:
    return statistics.median(measure() for _ in range(repeats))


@dataclass(frozen=True)
class Load:
    """Times are medians, or 99th percentiles, over the requests."""

    concurrency: int
    output_tokens_per_second: float
    total_tokens_per_second: float
    first_token_ms: float
    first_token_ms_p99: float
    between_tokens_ms: float  # each request's mean
    between_tokens_ms_p99: float
    request_ms: float


def under_load(model: Model, rounds: Sequence[list[list[int]]], new_tokens: int) -> Load:
    """Each round's prompts arrive together, once the round before has ended."""
    times = [_arrivals(model, prompts, new_tokens) for prompts in rounds]
    seconds = statistics.median(max(last for _, last in each) for each in times)
    firsts, lasts = zip(*(pair for each in times for pair in each), strict=True)
    gaps = [(last - first) / max(1, new_tokens - 1) for first, last in zip(firsts, lasts, strict=True)]
    output = len(rounds[0]) * new_tokens
    return Load(
        len(rounds[0]),
        output / seconds,
        (output + sum(map(len, rounds[0]))) / seconds,
        *_milliseconds(firsts),
        *_milliseconds(gaps),
        _milliseconds(lasts)[0],
    )


def _arrivals(model: Model, prompts: list[list[int]], new_tokens: int) -> list[tuple[float, float]]:
    """The seconds until each request's first token and its last."""
    engine = engine_of(model)
    options = SamplingOptions(max_new_tokens=new_tokens, ignore_eos=True)
    start = time.perf_counter()
    jobs = [inputs_of(model).generation(prompt, options) for prompt in prompts]
    firsts: dict[Job, float] = {}
    lasts: dict[Job, float] = {}

    def record(changed: list[Job]) -> None:
        now = time.perf_counter() - start
        for job in changed:
            if len(job.sequence.tokens) > job.sequence.prompt_length:
                firsts.setdefault(job, now)
                lasts[job] = now

    engine.run(jobs, record)
    return [(firsts[job], lasts[job]) for job in jobs]


def _milliseconds(seconds: Sequence[float]) -> tuple[float, float]:
    return 1000 * statistics.median(seconds), 1000 * sorted(seconds)[len(seconds) * 99 // 100]
