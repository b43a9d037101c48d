"""What a comparison on a checkpoint found."""

import textwrap
from dataclasses import dataclass, field
from itertools import chain

from specloom.parity.compare.decoded import Decoding
from specloom.parity.compare.sanity import Prediction
from specloom.parity.reports import Failure, Report, error_lines


@dataclass
class CompareReport(Report):
    tokens: int = 0
    errors: dict[str, float] = field(default_factory=dict)
    proved: list[str] = field(default_factory=list)
    not_proved: list[str] = field(default_factory=list)
    decoding: Decoding | None = None  # of a quantised checkpoint that was decoded for the reference
    prediction: Prediction | None = None  # likewise, if it has a tokenizer

    def conclude(self) -> None:
        """Weighs the evidence about the decoding, and says what follows from it all."""
        if fault := self._decoding_fault():
            self.failure = Failure(fault)
        if not self.passed:
            return
        self.proved.append(f"the spec and the kernels give the reference's logits on these {self.tokens} tokens")
        self.not_proved.append("longer texts, cached decoding, 16-bit types and GPU kernels, none of which were run")
        if self.decoding and self.decoding.tensors:
            self._describe(self.decoding)

    def __str__(self) -> str:
        verdict, newline, rest = super().__str__().partition("\n")
        if self.passed and self.decoding and not self.decoding.proved:
            verdict += f", but the decoding of its {self.decoding.format} weights is NOT proved"
        elif self.passed and self._is_senseless():
            verdict += ", but the model makes NO sense of English"
        return verdict + newline + rest

    def _is_senseless(self) -> bool:
        return bool(self.prediction and self.prediction.trained and not self.prediction.makes_sense)

    def _decoding_fault(self) -> str | None:
        decoding = self.decoding
        if decoding and decoding.fault:
            return f"{decoding.fault}. Check that the config describes these weights"
        if self.passed and decoding and not decoding.proved and self._is_senseless():
            return (
                f"the model has been trained, yet {self.prediction}. Its {decoding.format} weights are probably "
                f"decoded wrongly. Nothing else can tell, since {decoding.obstacle}"
            )
        return None

    def _describe(self, decoding: Decoding) -> None:
        weights = f"{decoding.tensors} {decoding.format} weights"
        if decoding.confirmed:
            self.proved.append(f"{decoding.package} decodes {decoding.confirmed} of the {weights} as specloom does")
        if not decoding.proved:
            self.not_proved.append(
                f"the decoding of {decoding.tensors - decoding.confirmed} of the {weights}: {decoding.obstacle}, "
                "so the reference was given specloom's own"
            )
        if self.prediction and self.prediction.makes_sense:
            self.proved.append(f"the decoded model predicts English: {self.prediction}")
        else:
            why = self.prediction or "it cannot read the sample text"
            self.not_proved.append(f"that the decoded model makes sense: {why}")
        self.not_proved.append("the effect of rounding activations, which both sides leave in float32")

    def _details(self) -> list[str]:
        if not self.passed:
            return []
        claims = [f"proved: {claim}" for claim in self.proved] + [f"not proved: {claim}" for claim in self.not_proved]
        wrapped = (textwrap.wrap(claim, 110, subsequent_indent="  ", break_on_hyphens=False) for claim in claims)
        return [f"{self.tokens} tokens in float32", *error_lines(self.errors), *chain.from_iterable(wrapped)]
