"""Timing prefill and decode through a function that generates."""

import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

Generate = Callable[[list[list[int]], int], object]  # (prompts, new tokens for each)


@dataclass
class Stopwatch:
    """Every call gets fresh random prompts, so that no cache can answer it."""

    generate: Generate
    vocabulary: int
    seed: int = 0

    def __post_init__(self) -> None:
        self._random = random.Random(self.seed)

    def seconds(self, sequences: int, prompt_tokens: int, new_tokens: int) -> float:
        prompts = [self._random.choices(range(self.vocabulary), k=prompt_tokens) for _ in range(sequences)]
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
