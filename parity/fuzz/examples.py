"""The choices that make each example: one seeded string of bytes."""

import random
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle
from typing import Any

from specloom.parity.configs.rope_draws import Pick

CHOICES = 401  # a prime, so that choices which outrun the bytes do not fall in step with them


def choice_strings(examples: int, seed: int) -> Iterator[bytes]:
    """Enough for `examples`, if up to 19 in 20 are set aside. A longer run starts as a shorter one does."""
    yield bytes(CHOICES)  # the simplest example: each choice takes its first value
    generator = random.Random(seed)
    for _ in range(20 * examples + 99):
        yield generator.randbytes(CHOICES)


def picker(choices: bytes) -> Pick:
    stream = cycle(choices)

    def pick(values: Sequence[Any]) -> Any:
        return values[next(stream) % len(values)]

    return pick


def explore(attempt: Callable[[Pick], bool | None], examples: int, seed: int) -> None:
    """Until `attempt` has returned True for that many."""
    left = examples
    for choices in choice_strings(examples, seed):
        left -= bool(attempt(picker(choices)))
        if not left:
            return
