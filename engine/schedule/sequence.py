"""A request as the scheduler sees it."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from specloom.kernels.batch import NONE, PageGroup


@dataclass(eq=False)
class Sequence:
    # Set by its job.
    tokens: list[int]
    limit: int = 0  # the length that it may grow to
    outputs_from: int | None = None  # logits are wanted from this position on, and not only at the last
    cuts: Collection[int] = ()  # positions at which a run must end
    uncut: Collection[range] = ()  # positions that see each other, so that one step must compute them all
    needs_logits: bool = True
    prompt_keys: list[int] | None = None  # in place of the prompt's tokens, where those do not identify it
    cacheable: bool = False  # whether it reads and feeds the prefix cache
    boundaries: Collection[int] = ()  # lengths of prefixes that later prompts are likely to repeat

    draft: list[int] = field(default_factory=list)  # guesses at the tokens that follow
    alone_until: int = 0  # it was in a step that failed, and runs alone until it has this length

    # Set by the scheduler and the cache manager.
    computed: int = 0
    cached: int | None = None  # tokens that the prefix cache supplied when it first ran
    regime: int = 0
    marks: set[int] = field(default_factory=set)  # lengths at which its state goes to the prefix cache
    pages: dict[PageGroup, list[int]] = field(default_factory=dict)
    slot: int = NONE
    snapshot: int = NONE  # the slot that its first run starts from
    saved: dict[int, int] = field(default_factory=dict)  # by length: slots that the current run fills

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def first_output(self) -> int:
        if not self.needs_logits:
            return len(self.tokens)
        last = len(self.tokens) - 1
        return last if self.outputs_from is None else min(last, self.outputs_from)

    @property
    def keys(self) -> list[int]:
        """What the prefix cache knows each position by."""
        return self.tokens if self.prompt_keys is None else self.prompt_keys + self.tokens[self.prompt_length :]

    def around(self, end: int) -> range:
        """The `uncut` positions that a run would cut by ending there. If it would cut none, an empty range at `end`."""
        return next((run for run in self.uncut if run.start < end < run.stop), range(end, end))


def common_length(first: Iterable[int], second: Iterable[int]) -> int:
    length = 0
    for a, b in zip(first, second, strict=False):
        if a != b:
            break
        length += 1
    return length
