"""The choices that make each example, from hypothesis."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import cycle
from typing import Any

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity, strategies

from specloom.parity.rope_draws import Pick

CHOICES = 401  # a prime, so that choices which outrun the bytes do not fall in step with them


def choice_strings(examples: int, seed: int) -> Iterator[bytes]:
    """Enough for `examples`, if up to 19 in 20 are set aside. A longer run starts as a shorter one does."""
    given = 0
    for count in (2 * examples, 5 * examples + 20, 20 * examples + 100):
        strings = _generated(count, seed)
        yield from strings[given:]
        given = len(strings)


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


@lru_cache(8)  # `fuzz --all` asks for the same again for each spec
def _generated(count: int, seed: int) -> tuple[bytes, ...]:
    # One string of bytes makes all of an example's choices. Given a draw for each, hypothesis would spend most
    # examples on near-copies of earlier ones, and a reference model is too dear to build for those.
    found: list[bytes] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=count,
        phases=[Phase.generate],
        database=None,
        deadline=None,
        verbosity=Verbosity.quiet,
        suppress_health_check=list(HealthCheck),
    )
    @hypothesis.given(strategies.binary(min_size=CHOICES, max_size=CHOICES))
    def collect(choices: bytes) -> None:
        found.append(choices)

    collect()
    return tuple(found)
