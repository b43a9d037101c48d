"""The choices that make each example: one seeded string of bytes."""

import random
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle
from typing import Any

from specloom.parity.configs.rope_draws import Pick

CHOICES = 401  # bytes. It is prime, so that a draw which wraps around does not repeat the same choices.


def choice_strings(examples: int, seed: int) -> Iterator[bytes]:
    """Enough for `examples`, if up to 19 in 20 are set aside. A longer run starts as a shorter one does."""
    yield bytes(CHOICES)  # the simplest example: each choice takes its first value
    generator = random.Random(seed)
    for _ in range(20 * examples + 99):
        yield generator.randbytes(CHOICES)


def picker(choices: bytes) -> Pick:
    """A function that picks from a list of values, using one byte of `choices` for each pick."""
    stream = cycle(choices)

    def pick(values: Sequence[Any]) -> Any:
        return values[next(stream) % len(values)]

    return pick


def explore(attempt: Callable[[Pick], bool | None], examples: int, seed: int) -> None:
    """Call `attempt` with new choices until it has returned True `examples` times."""
    left = examples
    for choices in choice_strings(examples, seed):
        if attempt(picker(choices)):
            left -= 1
        if not left:
            return
