"""Testing the fuzzer: the fraction of planted faults that it catches."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from specloom.errors import ConfigError, SpecError
from specloom.parity.configs.defaults import wrong_defaults
from specloom.parity.configs.space import FuzzRuleError, Space
from specloom.parity.fuzz.fuzzing import Fuzzer
from specloom.parity.fuzz.trial import KeptTrials
from specloom.parity.mutate.mutants import Mutant, mutants
from specloom.parity.mutate.programs import program_of
from specloom.parity.reference import ReferenceUnavailable
from specloom.parity.reports import Report
from specloom.registry.factory import build
from specloom.registry.spec import Spec


@dataclass
class MutationReport(Report):
    examples: int = 0
    caught: dict[str, int] = field(default_factory=dict)  # by kind of fault
    invalid: int = 0  # these never reach the fuzzer, so they are not counted
    equivalent: list[str] = field(default_factory=list)
    survived: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return self.failure is None and not self.survived

    @property
    def valid(self) -> int:
        return sum(self.caught.values()) + len(self.equivalent) + len(self.survived)

    def _details(self) -> list[str]:
        if self.failure:
            return ["nothing was planted, since the spec itself fails"]
        caught = sum(self.caught.values())
        return [
            f"{caught} of {self.valid} valid mutants caught in {self.examples} examples ({caught / self.valid:.1%})",
            "caught: " + ", ".join(f"{count} {kind}" for kind, count in self.caught.items()),
            f"{self.invalid} more failed validation, and are not counted",
            *(f"equivalent (the same operations on the same tensors, in every branch): {m}" for m in self.equivalent),
            *(f"SURVIVED: {mutant}" for mutant in self.survived),
        ]


def run_mutants(fuzzer: Fuzzer, examples: int, seed: int) -> MutationReport:
    """Fuzz the spec, and then each mutant as if a user had written it."""
    space = fuzzer.space
    report = MutationReport(space.model_type, space.reference.name, fuzzer.run(examples, seed).failure, examples)
    if report.failure:
        return report
    original = Original(fuzzer)
    caught = Counter[str]()
    with KeptTrials() as kept:
        for mutant, planted in original.planted():
            if planted is None:
                report.invalid += 1
            elif any(wrong_defaults(planted)):
                caught[mutant.kind] += 1
            elif original.is_same_as(planted.spec):
                report.equivalent.append(mutant.description)
            elif _differs(replace(fuzzer, space=planted, kept=kept), examples, seed):
                caught[mutant.kind] += 1
            else:
                report.survived.append(mutant.description)
    report.caught = dict(caught)
    return report


class Original:
    """The spec that a fuzzer has just passed, with configs that between them reach all of its branches."""

    def __init__(self, fuzzer: Fuzzer) -> None:
        assert fuzzer.campaign
        self._space = fuzzer.space
        self._configs = [case.config for case in fuzzer.campaign.steering.witnesses]
        self._programs: dict[int, Any] = {}

    def planted(self) -> Iterator[tuple[Mutant, Space | None]]:
        """Each mutant, with its space if it is valid."""
        space = self._space
        for mutant in mutants(space.spec, [build(space.spec, config) for config in self._configs]):
            spec = self._if_valid(mutant)
            yield mutant, Space(spec, space.reference, space.model_type, space.ranks) if spec else None

    def is_same_as(self, mutant: Spec) -> bool:
        try:
            return all(self._program(i) == program_of(build(mutant, c)) for i, c in enumerate(self._configs))
        except (ConfigError, SpecError):
            return False

    def _program(self, index: int) -> Any:
        if index not in self._programs:
            self._programs[index] = program_of(build(self._space.spec, self._configs[index]))
        return self._programs[index]

    def _if_valid(self, mutant: Mutant) -> Spec | None:
        """Valid means that `specloom check` would pass it, alone and with some config."""
        with suppress(SpecError):
            spec = Spec.of(self._space.spec.path, mutant.tree)
            for config in self._configs:
                with suppress(ConfigError):
                    build(spec, config)
                    return spec
        return None


def _differs(fuzzer: Fuzzer, examples: int, seed: int) -> bool:
    """A run that fails because it proved too little is no catch."""
    try:
        fuzzer.run(examples, seed, explain=False)
    except (FuzzRuleError, ReferenceUnavailable):
        return False
    return fuzzer.failing is not None
