"""What fuzzing another engine found."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from specloom.parity.against.engines import Verdict


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    message: str
    keys: dict[str, Any]  # the changes to the usual config that cause it; none if no config that was tried agrees
    config: dict[str, Any]
    folder: str | None = None  # where it is reproduced

    def lines(self) -> list[str]:
        cause = ", ".join(f"{key} = {json.dumps(value)}" for key, value in self.keys.items())
        lines = [f"{cause or 'every config that was tried'} {self.verdict}: {self.message}"]
        if not self.keys or self.verdict in ("crashes", "hangs"):
            lines.append(f"  config: {json.dumps(self.config)}")
        if self.folder:
            lines.append(f"  reproduced in {self.folder}")
        return lines


@dataclass
class AgainstReport:
    model_type: str
    engine: str
    seed: int
    usual: dict[str, Any] | None = None  # a config for which the engine agrees
    agreed: int = 0  # examples, each without the keys of the findings
    rounded: int = 0  # how many of those were past the float32 bound, but within what 16-bit rounding explains
    findings: list[Finding] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        """An engine may refuse some configs, since that misleads nobody."""
        return self.agreed > 0 and all(found.verdict in ("is refused", "is not converted") for found in self.findings)

    def to_dict(self) -> dict[str, Any]:
        return {"passed": self.passed, **asdict(self)}

    def __str__(self) -> str:
        lines = [f"{self.model_type}: {'passed' if self.passed else 'FAILED'} against {self.engine}"]
        lines += [line for finding in self.findings for line in finding.lines()]
        if self.usual:
            lines.append(f"{'without those keys, ' if self.findings else ''}{self.agreed} examples agreed")
        if self.rounded:
            lines.append(f"{self.rounded} of them agreed only to 16-bit precision")
        if self.usual and self.findings:
            lines.append(f"those keys are changes to this config, which agrees: {json.dumps(self.usual)}")
        return "\n  ".join(lines)
