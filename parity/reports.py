"""What a comparison found."""

import json
import math
import textwrap
from dataclasses import asdict, dataclass, field
from typing import Any

_MEANINGS = {
    "q": "the query projection",
    "k": "the key projection",
    "v": "the value projection",
    "out": "the output projection",
    "gate": "the gate's projection",
    "up": "the up projection",
    "down": "the down projection",
    "q_norm": "the norm on the queries",
    "k_norm": "the norm on the keys",
    "rope": "the rotation",
    "scores": "the attention scores, or their mask",
    "output_gate": "the gate on the output",
    "conv": "the convolution",
}


@dataclass(frozen=True)
class Failure:
    message: str
    backend: str | None = None
    layer: int | None = None  # the first that diverges; None outside the layers
    part: str | None = None  # a sublayer, a sublayer's norm, "output", "embedding", "final_norm" or "head"
    stack: str | None = None  # in an example with images: "tower", "projector" or "text"
    errors: dict[str, float] = field(default_factory=dict)  # by layer, as fractions of the largest value
    spec_lines: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)  # keys that the failure needs and the spec ignores
    config: dict[str, Any] | None = None
    replay: str | None = None
    inner: str | None = None  # the first value within a sublayer that differs, such as "q", "rope" or "router"
    exchanged_with: str | None = None  # another such value, if the layer agrees once the two are exchanged

    def lines(self) -> list[str]:
        lines = [self.message + (f" ({self.backend} backend)" if self.backend else "")]
        if self.unread:
            lines.append(f"the spec neither reads nor refuses {', '.join(self.unread)}, which the reference obeys")
        if self.stack:
            lines.append(f"the difference is in the {self.stack}")
        if self.part:
            part = "the residual sum" if self.part == "output" else self.part
            place = part if self.layer is None else f"layer {self.layer}, {part}"
            lines.append(f"first divergence: {place}" + (f", {_described(self.inner)}" if self.inner else ""))
        if self.exchanged_with:
            lines.append(f"the layer agrees once {self.inner} and {self.exchanged_with} are exchanged")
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


@dataclass(frozen=True)
class UnreachedBranch:
    reason: str
    where: str  # its file and line
    declared: bool  # by `fuzz.unreachable`, or by a spec that leaves no config a way to it


@dataclass
class FuzzReport(Report):
    seed: int = 0
    backends: list[str] = field(default_factory=list)
    compared: int = 0
    set_aside: dict[str, int] = field(default_factory=dict)  # by reason
    set_aside_examples: dict[str, str] = field(default_factory=dict)
    fields: dict[str, str] = field(default_factory=dict)  # exercised, refused, inert or unvaried
    with_images: int = 0  # further examples that were compared, each with a tower and images in its prompt
    steered: int = 0  # how many of those compared were made for a branch
    reached: dict[str, int] = field(default_factory=dict)  # by branch: the float32 examples that exercised it
    unreached: dict[str, UnreachedBranch] = field(default_factory=dict)
    redrawn: dict[str, int] = field(default_factory=dict)  # configs that one side refused, by reason
    allowed: dict[str, int] = field(default_factory=dict)  # what was let pass within an example
    not_covered: list[str] = field(default_factory=list)  # sections that the reference cannot judge

    def _details(self) -> list[str]:
        steered = f" ({self.steered} of them steered to a branch)" if self.steered else ""
        lines = [f"{self.compared} examples agreed on {' and '.join(self.backends)}, with seed {self.seed}{steered}"]
        if self.with_images:
            lines.append(f"{self.with_images} further examples agreed, with a vision tower and images in the prompt")
        lines += [f"{count} set aside: {self.set_aside_examples[reason]}" for reason, count in self.set_aside.items()]
        lines += [f"{count} configs drawn again: {reason}" for reason, count in self.redrawn.items()]
        lines += [f"{count} allowed: {what}" for what, count in self.allowed.items()]
        if self.passed and self.reached:
            label = f"reached {len(self.reached)} of {len(self.reached) + len(self.unreached)} branches: "
            lines += _listed(label, [f"{name} ({count})" for name, count in self.reached.items()])
        for name, branch in self.unreached.items():
            label = "unreachable" if branch.declared else "not reached"
            lines += _wrapped(f"{label}: ", f"{name} ({branch.where}): {branch.reason}")
        if not self.passed:
            return lines
        for status in ("exercised", "refused", "inert", "unvaried"):
            if keys := [key for key, own in self.fields.items() if own == status]:
                lines += _wrapped(f"{status}: ", ", ".join(keys))
        if self.not_covered:
            lines.append(f"not covered, since the reference has no counterpart: {', '.join(self.not_covered)}")
        return lines


def error_lines(errors: dict[str, float]) -> list[str]:
    return _listed("error by layer: ", [f"{name} {error:.1e}" for name, error in errors.items()]) if errors else []


def _described(inner: str) -> str:
    return f"{inner} ({_MEANINGS[inner]})" if inner in _MEANINGS else inner


def _listed(label: str, items: list[str]) -> list[str]:
    """The items, wrapped so that a line breaks only between two of them."""
    text = ", ".join(item.replace(" ", "\0") for item in items)
    return [line.replace("\0", " ") for line in _wrapped(label, text)]


def _wrapped(label: str, text: str) -> list[str]:
    return textwrap.wrap(label + text, 110, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)


def _finite(node: Any) -> Any:
    """With null in place of infinity and NaN, which JSON lacks."""
    if isinstance(node, dict):
        return {key: _finite(value) for key, value in node.items()}
    return None if isinstance(node, float) and not math.isfinite(node) else node
