"""Running examples under hypothesis."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import cycle
from typing import Any

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity, strategies
from hypothesis.errors import Unsatisfiable

from specloom.parity.rope_draws import Pick

CHOICES = 401  # a prime, so that choices which outrun the bytes do not fall in step with them


class _Enough(BaseException):
    """Ends the search at once. Shrinking knows more about configs than hypothesis can, so it is done apart."""


def explore(attempt: Callable[[Pick], bool | None], examples: int, seed: int) -> None:
    """`attempt` returns True for an example that counts, None for one that does not, and False to stop."""
    counted = wasted = 0

    @hypothesis.seed(seed)
    @hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=examples,
        phases=[Phase.generate],
        database=None,
        deadline=None,
        verbosity=Verbosity.quiet,
        suppress_health_check=list(HealthCheck),
    )
    # One string of bytes makes all the choices. Given a draw for each, hypothesis would spend most
    # examples on near-copies of earlier ones, and a reference model is too dear to build for those.
    @hypothesis.given(strategies.binary(min_size=CHOICES, max_size=CHOICES))
    def run(choices: bytes) -> None:
        nonlocal counted, wasted
        stream = cycle(choices)

        def pick(values: Sequence[Any]) -> Any:
            return values[next(stream) % len(values)]

        outcome = attempt(pick)
        counted, wasted = counted + bool(outcome), wasted + (outcome is None)
        if outcome is False or wasted > 20 + 4 * (counted and examples):
            raise _Enough
        hypothesis.assume(outcome)

    with suppress(_Enough, Unsatisfiable):
        run()
