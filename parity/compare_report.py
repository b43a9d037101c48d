"""What a comparison on a checkpoint found."""

from dataclasses import dataclass, field

from specloom.parity.reports import Report, error_lines


@dataclass
class CompareReport(Report):
    tokens: int = 0
    errors: dict[str, float] = field(default_factory=dict)

    def _details(self) -> list[str]:
        return [f"{self.tokens} tokens in float32", *error_lines(self.errors)] if self.passed else []
