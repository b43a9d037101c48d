"""What a job may give the blocks beside its tokens."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from specloom.engine.schedule.sequence import Sequence


class Given(Protocol):
    def apply_to(self, sequence: Sequence) -> None:
        """Tells a new sequence what the scheduler and the prefix cache must know."""

    def inputs(self, start: int, stop: int) -> Mapping[str, Tensor]:
        """Those of a span over these positions. The step thread calls it."""


@dataclass(frozen=True)
class GivenRows:
    """Inputs that are known for every position."""

    rows: Mapping[str, Tensor]

    def apply_to(self, sequence: Sequence) -> None:
        pass

    def inputs(self, start: int, stop: int) -> Mapping[str, Tensor]:
        return {name: rows[start:stop] for name, rows in self.rows.items()}
