"""What a comparison found."""

import json
import math
import textwrap
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Failure:
    message: str
    backend: str | None = None
    layer: int | None = None  # the first that diverges; None outside the layers
    part: str | None = None  # a step, a step's norm, "output", "embedding", "final_norm" or "head"
    errors: dict[str, float] = field(default_factory=dict)  # by layer, as shares of the largest value
    spec_lines: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)  # keys that the failure needs and the spec ignores
    config: dict[str, Any] | None = None
    replay: str | None = None

    def lines(self) -> list[str]:
        lines = [self.message + (f" ({self.backend} backend)" if self.backend else "")]
        if self.unread:
            lines.append(f"the spec neither reads nor refuses {', '.join(self.unread)}, which the reference obeys")
        if self.part:
            part = "the residual sum" if self.part == "output" else self.part
            lines.append("first divergence: " + (part if self.layer is None else f"layer {self.layer}, {part}"))
        lines += error_lines(self.errors)
        if self.spec_lines:
            lines += ["lines of the spec:", *(f"  {line}" for line in self.spec_lines)]
        if self.config:
            lines += _wrapped("minimal config: ", json.dumps(self.config))
        if self.replay:
            lines.append(f"replay: {self.replay}")
        return lines


@dataclass
class Report:
    model_type: str
    reference: str  # the class, or the file, that the spec was compared with
    failure: Failure | None = None

    @property
    def passed(self) -> bool:
        return self.failure is None

    def assert_passed(self) -> None:
        __tracebackhide__ = True
        if not self.passed:
            raise AssertionError(str(self))

    def to_dict(self) -> dict[str, Any]:
        return _finite({"passed": self.passed, **asdict(self)})

    def __str__(self) -> str:
        verdict = f"{self.model_type}: {'passed' if self.passed else 'FAILED'} against {self.reference}"
        lines = [*(self.failure.lines() if self.failure else ()), *self._details()]
        return "\n  ".join([verdict, *lines])

    def _details(self) -> list[str]:
        return []


@dataclass
class FuzzReport(Report):
    seed: int = 0
    backends: list[str] = field(default_factory=list)
    compared: int = 0
    set_aside: dict[str, int] = field(default_factory=dict)  # by reason
    set_aside_examples: dict[str, str] = field(default_factory=dict)
    fields: dict[str, str] = field(default_factory=dict)  # exercised, refused, inert or unvaried

    def _details(self) -> list[str]:
        lines = [f"{self.compared} examples agreed on {' and '.join(self.backends)}, with seed {self.seed}"]
        lines += [f"{count} set aside: {self.set_aside_examples[reason]}" for reason, count in self.set_aside.items()]
        for status in ("exercised", "refused", "inert", "unvaried") if self.passed else ():
            if keys := [key for key, own in self.fields.items() if own == status]:
                lines += _wrapped(f"{status}: ", ", ".join(keys))
        return lines


def error_lines(errors: dict[str, float]) -> list[str]:
    parts = (f"{name} {error:.1e}".replace(" ", "\0") for name, error in errors.items())
    return [line.replace("\0", " ") for line in _wrapped("error by layer: ", ", ".join(parts))] if errors else []


def _wrapped(label: str, text: str) -> list[str]:
    return textwrap.wrap(label + text, 110, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)


def _finite(node: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(node, dict):
        return {key: _finite(value) for key, value in node.items()}
    return None if isinstance(node, float) and not math.isfinite(node) else node
