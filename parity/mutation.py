"""Testing the fuzzer: the share of planted faults that it catches."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor

from specloom.engine.placement import Placement
from specloom.errors import ConfigError, SpecError
from specloom.kernels.batch import Batch, Shape
from specloom.kernels.layouts import Layout
from specloom.kernels.reference import ReferenceBackend
from specloom.parity.examples import explore
from specloom.parity.fuzzing import Fuzzer
from specloom.parity.lone import lone_runner
from specloom.parity.mutants import Mutant, mutants
from specloom.parity.reference import quietly
from specloom.parity.reports import Report
from specloom.parity.rope_draws import Pick
from specloom.parity.space import Space, Unusable
from specloom.registry.factory import Blueprint, build
from specloom.registry.spec import Spec

SAMPLES = 40  # configs on which a mutant must be valid, and on which it may prove equivalent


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
            *(
                f"equivalent (the same operations on the same tensors, on {SAMPLES} configs): {m}"
                for m in self.equivalent
            ),
            *(f"SURVIVED: {mutant}" for mutant in self.survived),
        ]


def run_mutants(fuzzer: Fuzzer, examples: int, seed: int) -> MutationReport:
    space = fuzzer.space
    report = MutationReport(space.model_type, space.reference.name, fuzzer.run(examples, seed).failure, examples)
    if report.failure:
        return report
    samples, caught = _samples(space, seed), Counter[str]()
    for mutant in mutants(space.spec, samples):
        if not (spec := _if_valid(space.spec, mutant, samples)):
            report.invalid += 1
            continue
        planted = replace(fuzzer, space=Space(spec, space.reference, space.model_type, space.ranks))
        outcome = planted.run(examples, seed, explain=False)
        if not outcome.passed and (planted.failing or not outcome.set_aside):  # comparing nothing is no catch
            caught[mutant.kind] += 1
        else:
            (report.equivalent if _equivalent(spec, samples) else report.survived).append(mutant.description)
    report.caught = dict(caught)
    return report


def _samples(space: Space, seed: int) -> list[Blueprint]:
    samples = []

    def attempt(pick: Pick) -> bool | None:
        with suppress(Unusable):
            samples.append(build(space.spec, space.draw(pick, ["reference"], seed).config))
            return True
        return None

    with quietly():
        explore(attempt, SAMPLES, seed)
    return samples


def _if_valid(original: Spec, mutant: Mutant, samples: Sequence[Blueprint]) -> Spec | None:
    """Valid means that `specloom check` would pass it, alone and with some config."""
    accepted = 0
    try:
        spec = Spec.of(original.path, mutant.tree)
        for sample in samples:
            with suppress(ConfigError):
                accepted += bool(build(spec, sample.scope.outer))
    except SpecError:
        return None
    return spec if accepted else None


def _equivalent(mutant: Spec, samples: Sequence[Blueprint]) -> bool:
    try:
        pairs = ((sample.spec, mutant, sample.scope.outer) for sample in samples)
        return all(_program(build(a, config)) == _program(build(b, config)) for a, b, config in pairs)
    except ConfigError:
        return False


def _program(blueprint: Blueprint) -> Any:
    """The stored tensor behind each parameter, the constants, and every operation with its operands."""
    decoder, planner, seen = blueprint.decoder, blueprint.planner, dict[int, int]()
    runner, span = lone_runner(decoder, Placement(torch.float32, torch.device("meta"), ReferenceBackend()), [0, 1, 2])
    step, _, _ = runner.trace(Shape.of([span]))

    def described(value: Any) -> Any:
        if isinstance(value, Tensor):
            storage = seen.setdefault(value.untyped_storage()._cdata, len(seen))
            return storage, value.storage_offset(), value.shape, value.stride()
        if isinstance(value, Layout | Batch):
            return seen.setdefault(id(value), len(seen))
        return [described(item) for item in value] if isinstance(value, tuple | list) else value

    operations = [(op.name, [described(getattr(op, f.name)) for f in fields(op)]) for op in step.ops]  # type: ignore[arg-type]
    tensors = [(p.place, p.role, p.kind, p.plus, list(planner.ways(p))) for p in decoder.inventory.parameters]
    return operations, tensors, [values.tolist() for _, values in decoder.inventory.constants.values()]
