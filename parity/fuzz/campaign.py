"""One run of the fuzzer: random examples, then those that steering asks for, and whether together they prove a spec."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field

from specloom.parity.configs.cases import Case
from specloom.parity.configs.space import Space, Unusable
from specloom.parity.fuzz.examples import choice_strings, picker
from specloom.parity.fuzz.steering import Example, Steering
from specloom.parity.fuzz.trial import ROUNDING_REASONS, Inconclusive, KeptTrials, Mismatch, RunCase, run_case
from specloom.parity.fuzz.workers import in_order, worker_count

MAX_SET_ASIDE_AT_START = 20  # a run gives up after so many inconclusive examples, if none has been compared yet
ROUNDING_ALLOWANCE = 2  # differences that any run may put down to rounding
ROUNDING_FRACTION = 0.1  # and so many more for each example that was compared


@dataclass
class Outcome:
    """The result of one example: it agreed, it has a `mismatch`, or it was set aside for a `reason`.

    It is sent from a worker process, so it holds no exception.
    """

    example: Example | None = None
    mismatch: Mismatch | None = None
    reason: str | None = None  # why it was set aside
    detail: str = ""
    redrawn: Counter[str] = field(default_factory=Counter)
    allowed: Counter[str] = field(default_factory=Counter)


class Campaign:
    def __init__(
        self,
        space: Space,
        backends: Sequence[str],
        seed: int,
        kept: KeptTrials | None = None,
        run: RunCase | None = None,
    ) -> None:
        self.space = space
        self.steering = Steering(space, backends, seed)
        self.compared: list[Case] = []
        self.steered = 0  # how many of those were made for a branch
        self.failing: Case | None = None
        self.mismatch: Mismatch | None = None
        self.set_aside = Counter[str]()  # by reason, as are the next three
        self.first_set_aside: dict[str, str] = {}
        self.redrawn = Counter[str]()
        self.allowed = Counter[str]()
        self._backends = backends
        self._seed = seed
        self._kept = kept
        self._run_case = (run or run_case) if kept is None else kept.run_case

    def run(self, examples: int) -> None:
        """Stops at the first difference."""
        self._run_random(examples)
        if self.failing or len(self.compared) < examples:
            return
        self.space.check_values(self.compared[0].config)
        while not self.failing and (example := self.steering.next_example()):
            self._note(self._compare(Outcome(example)))

    def shortfall(self, examples: int) -> str | None:
        """Why a run that found no difference still proves too little."""
        compared = len(self.compared)
        if not compared:
            return "every example was set aside, so nothing was compared"
        if compared < examples:
            return (
                f"only {compared} of {examples} examples were compared, since {self.set_aside.total()} were set aside"
            )
        by_rounding = sum(self.set_aside[reason] for reason in ROUNDING_REASONS)
        most = ROUNDING_ALLOWANCE + int(ROUNDING_FRACTION * compared)
        if by_rounding > most:
            return (
                f"{by_rounding} differences were put down to rounding, and a run of {compared} examples may have {most}"
            )
        names = [name for name, why in self.steering.unreached.items() if why.unproved]
        if names:
            return f"no example exercised {', '.join(names)}. If none can, say why under fuzz.unreachable"
        return None

    def _run_random(self, examples: int) -> None:
        # A fork can neither talk to this process's followers nor add to its kept trials.
        workers = worker_count(examples) if self.space.ranks == 1 and self._kept is None else 1
        with closing(in_order(self._attempt, choice_strings(examples, self._seed), workers)) as outcomes:
            for outcome in outcomes:
                self._note(outcome)
                hopeless = not self.compared and self.set_aside.total() > MAX_SET_ASIDE_AT_START
                if self.failing or hopeless or len(self.compared) == examples:
                    return

    def _attempt(self, choices: bytes) -> Outcome:
        outcome = Outcome()
        try:
            drawn = self.space.draw_with_choices(picker(choices), self._backends, self._seed, outcome.redrawn)
        except Unusable as why:
            outcome.reason = why.reason
            outcome.detail = str(why)
            return outcome
        outcome.example = Example(*drawn)
        return self._compare(outcome)

    def _compare(self, outcome: Outcome) -> Outcome:
        assert outcome.example
        try:
            outcome.mismatch = self._run_case(
                self.space.spec, self.space.reference, outcome.example.case, outcome.allowed
            )
        except Inconclusive as why:
            outcome.reason = why.reason
            outcome.detail = str(why)
        return outcome

    def _note(self, outcome: Outcome) -> None:
        example = outcome.example
        self.redrawn += outcome.redrawn
        if outcome.reason:
            self.set_aside[outcome.reason] += 1
            self.first_set_aside.setdefault(outcome.reason, outcome.detail)
            if example:
                self.steering.note_set_aside(example, outcome.reason, outcome.detail)
            return
        assert example
        if outcome.mismatch:
            self.failing = example.case
            self.mismatch = outcome.mismatch
            return
        self.compared.append(example.case)
        if example.aims:
            self.steered += 1
        self.allowed += outcome.allowed
        self.steering.note_compared(example)
