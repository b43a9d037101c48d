"""Running one case on both sides."""

import copy
import json
import tempfile
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from specloom.blocks.stack.decoder import Tap
from specloom.engine.execute.placement import DTYPES
from specloom.engine.jobs import ForwardJob
from specloom.engine.loader import load
from specloom.engine.model import Model, engine_of, inputs_of, loaded_of
from specloom.errors import CheckpointError, ResourceError, SpecloomError
from specloom.parity.bounds import FLOAT32_BOUND, HALF_BOUND, ROUTER_TIE, excess, largest_error, rms_error
from specloom.parity.configs.cases import Case, FileLayout
from specloom.parity.fuzz.routing import closest_choices
from specloom.parity.fuzz.serving import serving_mismatch
from specloom.parity.reference import CANNOT_RUN, Reference, brief, logits_of, save
from specloom.registry.spec import Spec

GENERATED = 2  # tokens at the end of the first sequence that come from `generate`
MORE_SEQUENCES = 32
NUDGES = 2
KEPT_TRIALS = 200  # of at most 6 MB each, unless a branch needs a larger model

# The reasons for which a difference is put down to rounding. A run bounds how often they are given.
ARGMAX_TIE = "a near-tie in an argmax"
ROUTER_NEAR_TIE = "a near-tie in a router or an indexer"
NOISY = "rounding moves the reference's own logits"
ROUNDING_REASONS = (ARGMAX_TIE, ROUTER_NEAR_TIE, NOISY)

MismatchKind = Literal["logits", "tokens", "gradients", "serving", "load", "crash"]


@dataclass(frozen=True)
class Mismatch:
    kind: MismatchKind
    message: str
    backend: str | None = None
    error: float = float("inf")  # as a multiple of the bound


class Inconclusive(Exception):
    """The case proves nothing either way."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason}: {detail}" if detail else reason)
        self.reason = reason


class Trial:
    """The reference's side of a case, and its checkpoint in `folder`."""

    def __init__(self, reference: Reference, case: Case, folder: Path) -> None:
        self.reference = reference
        self.case = case
        self.folder = folder
        self._expected: dict[tuple[int, ...], Tensor] = {}
        self._noises: dict[tuple[int, ...], float] = {}
        self.allowed = Counter[str]()  # what was let pass on the way to a verdict
        with reference_side():
            self.module = reference.build(case.config, case.seed, DTYPES[case.dtype])
            self.write(folder, case.layout)

    def write(self, folder: Path, layout: FileLayout) -> None:
        case = self.case
        options: dict[str, Any] = {"save_original_format": layout != "in_memory"}
        if layout == "sharded":
            options["max_shard_size"] = sum(p.numel() for p in self.module.parameters()) * 3 // 2
        module = self.module if case.dtype == "float32" else copy.deepcopy(self.module).to(DTYPES[case.dtype])
        save(module, folder, **options)
        (folder / "config.json").write_text(json.dumps(case.config, indent=2))

    def expected(self, tokens: Sequence[int]) -> Tensor:
        if tuple(tokens) not in self._expected:
            with reference_side():
                logits = logits_of(self.module, tokens).float()
            if not logits.isfinite().all():
                raise Inconclusive("the reference's logits are not finite")
            if logits.shape[1] > 1 and logits.max() == logits.min():
                raise Inconclusive("the reference's logits are all the same")
            self._expected[tuple(tokens)] = logits
        return self._expected[tuple(tokens)]

    def load(self, spec: Spec, backend: str, whole: bool = False) -> Model:
        case = self.case
        options: dict[str, Any] = {"spec": spec, "max_batch_tokens": case.batch_tokens}
        options["tensor_parallel"] = 1 if whole else case.ranks
        options |= {"dtype": case.dtype, "backend": backend, "device": "auto" if backend == "triton" else "cpu"}
        try:
            return load(self.folder, **options)
        except CheckpointError:
            if case.layout != "in_memory":
                raise
        # Specs follow the files as transformers saves them. Names in memory need only load from memory.
        self.allowed["tensors under their names in memory loaded from the module, but not from a file"] = 1
        return load(self.module, **options)

    def check(self, spec: Spec) -> Mismatch | None:
        """Raises Inconclusive where the case cannot tell."""
        for backend in self.case.backends:
            try:
                mismatch = self._check(spec, self.load(spec, backend))
                if self.case.served and backend == self.case.backends[-1]:
                    mismatch = mismatch or self._check_serving(spec, backend)
            except (Inconclusive, ResourceError):
                raise
            except Exception as error:
                self.expected([0, 1])  # a config that the reference cannot run either proves nothing
                if not isinstance(error, SpecloomError):
                    return Mismatch("crash", brief(error), backend)
                text = str(error).replace(f"{self.folder}/", "").replace(str(self.folder), "the checkpoint")
                return Mismatch("load", text)
            if mismatch:
                return mismatch
        return None

    def _check_serving(self, spec: Spec, backend: str) -> Mismatch | None:
        with tempfile.TemporaryDirectory(prefix="specloom-") as folder:
            self.write(Path(folder), "saved")
            message = serving_mismatch(Path(folder), spec, backend, self.case.seed, self.case.ranks, self.allowed)
        return Mismatch("serving", message, backend) if message else None

    def sequences(self, model: Model) -> tuple[list[list[int]], int]:
        """The case's tokens, and how many at the end of the first the model chose itself."""
        prompts = self.case.prompts(engine_of(model).runner.bounds.vocabulary)
        generated = (
            min(GENERATED, len(prompts[0]) - 1) if self.case.dtype == "float32" and inputs_of(model).has_head else 0
        )
        if generated:
            self.expected(prompts[0][:1])  # non-finite logits are the reference's to report first
            prompts[0][-generated:] = model.generate(prompts[0][:-generated], generated, 0, ignore_eos=True).token_ids
        return prompts, generated

    def read(self, model: Model, sequences: Sequence[list[int]], taps: Container[Tap] = ()) -> list[ForwardJob]:
        jobs = [ForwardJob(list(tokens), taps, self.case.cuts(tokens)) for tokens in sequences]
        engine_of(model).run(jobs)
        return jobs

    def _check(self, spec: Spec, model: Model) -> Mismatch | None:
        if loaded_of(model).blueprint.spec is not spec:  # loading has mended it, from the head that it found stored
            return Mismatch("load", "the spec ties the head to the embedding, and the reference does not")
        sequences, generated = self.sequences(model)
        if self.case.dtype != "float32":
            return self._check_half(model, sequences)
        theirs = [self.expected(tokens) for tokens in sequences]
        ours = [job.logits.cpu() for job in self.read(model, sequences)]
        if ours[0].shape != theirs[0].shape:
            return Mismatch("logits", f"there are {ours[0].shape[1]} logits a token, not {theirs[0].shape[1]}")
        for tokens, our_logits, their_logits in zip(sequences, ours, theirs, strict=True):
            error = largest_error(our_logits, their_logits)
            if error > FLOAT32_BOUND:
                self._raise_if_rounding(spec, tokens, our_logits)
                return Mismatch("logits", excess(error), model.backend, error / FLOAT32_BOUND)
        tokens = sequences[0]
        for index in range(len(tokens) - generated, len(tokens)):
            if tokens[index] != theirs[0][index - 1].argmax():
                row = self.expected(tokens[:index])[-1]  # later tokens can change the rotary regime
                if tokens[index] == row.argmax():
                    continue
                if row.max() - row[tokens[index]] <= 2 * FLOAT32_BOUND * row.abs().max():
                    raise Inconclusive(ARGMAX_TIE)
                message = f"greedy decoding gives token {tokens[index]} at position {index}, not {int(row.argmax())}"
                return Mismatch("tokens", message, model.backend)
        return None

    def _check_half(self, model: Model, sequences: list[list[int]]) -> Mismatch | None:
        ratio = self._half_ratio(model, sequences)
        if ratio > HALF_BOUND:
            # One sensitive token can outweigh all others in either error, so the verdict rests on many more.
            self.allowed["a 16-bit case was past its bound until it was given more tokens"] += 1
            more = self.case.changed(lengths=(48,) * MORE_SEQUENCES, seed=self.case.seed + 1)
            ratio = self._half_ratio(model, sequences + more.prompts(engine_of(model).runner.bounds.vocabulary))
        if ratio <= HALF_BOUND:
            return None
        message = f"in {self.case.dtype} the RMS error is {ratio:.2f} times the reference's, not {HALF_BOUND} or less"
        return Mismatch("logits", message, model.backend, ratio / HALF_BOUND)

    def _half_ratio(self, model: Model, sequences: list[list[int]]) -> float:
        exact = torch.cat([self.expected(tokens) for tokens in sequences])
        with reference_side():
            own = rms_error(torch.cat([logits_of(self._half, tokens) for tokens in sequences]), exact)
        if own == float("inf"):
            raise Inconclusive("the reference's logits are not finite")
        return rms_error(torch.cat([job.logits.cpu() for job in self.read(model, sequences)]), exact) / max(own, 1e-30)

    @cached_property
    def _half(self) -> Any:
        """The reference in the case's own type."""
        if hasattr(self.module, "save_pretrained"):
            return self.reference.load(self.folder, DTYPES[self.case.dtype])
        return copy.deepcopy(self.module).to(DTYPES[self.case.dtype])

    def _noise(self, tokens: tuple[int, ...]) -> float:
        """How far rounding alone moves the reference's own logits.

        Float64 is only one sample of that, and some references return to float32 inside. Nudges give more samples.
        """
        if tokens not in self._noises:
            others = [logits_of(nudged(self.module, seed), tokens) for seed in range(NUDGES)]
            with suppress(Exception):  # some references cannot run in float64
                others.append(logits_of(copy.deepcopy(self.module).double(), tokens))
            self._noises[tokens] = max(largest_error(self.expected(tokens), logits.float()) for logits in others)
        return self._noises[tokens]

    def _raise_if_rounding(self, spec: Spec, tokens: list[int], ours: Tensor) -> None:
        """Raises Inconclusive if rounding alone explains an error."""
        theirs = self.expected(tokens)
        noise = self._noise(tuple(tokens))
        if FLOAT32_BOUND / 4 < noise < float("inf") and largest_error(ours, theirs) < 100 * noise:
            raise Inconclusive(NOISY)
        # Another choice cannot change earlier tokens, so the tie must be at or before the first wrong one.
        agrees = (ours - theirs).abs().amax(1) <= FLOAT32_BOUND * theirs.abs().max()
        first = int((~agrees).int().argmax())
        gaps = closest_choices(self.load(spec, "reference", whole=True), tokens)
        if ours.isfinite().all() and gaps[: first + 1].min() < ROUTER_TIE:
            raise Inconclusive(ROUTER_NEAR_TIE)


@contextmanager
def trial_of(reference: Reference, case: Case) -> Iterator[Trial]:
    with tempfile.TemporaryDirectory(prefix="specloom-") as folder:
        yield Trial(reference, case, Path(folder))


def run_case(spec: Spec, reference: Reference, case: Case, allowed: Counter[str] | None = None) -> Mismatch | None:
    with trial_of(reference, case) as trial:
        mismatch = trial.check(spec)
    if allowed is not None:
        allowed += trial.allowed
    return mismatch


RunCase = Callable[..., Mismatch | None]  # as `run_case`


class KeptTrials(ExitStack):
    """Runs cases as `run_case` does, but keeps the reference's side of the first few for the next spec."""

    def __init__(self) -> None:
        super().__init__()
        self._kept: dict[str, Trial] = {}

    def run_case(self, spec: Spec, reference: Reference, case: Case, allowed: Counter[str]) -> Mismatch | None:
        key = case.to_json()
        if key not in self._kept and len(self._kept) < KEPT_TRIALS:
            self._kept[key] = self.enter_context(trial_of(reference, case))
        return self._kept[key].check(spec) if key in self._kept else run_case(spec, reference, case, allowed)


def nudged(module: Any, seed: int) -> Any:
    """A copy in which each weight has moved to one of the two float32 numbers next to it, or not at all."""
    moved = copy.deepcopy(module)
    generator = torch.Generator().manual_seed(seed)
    for weight in moved.parameters():
        direction = torch.randint(-1, 2, weight.shape, generator=generator)
        weight.data = weight.data.nextafter(weight.data + direction)
    return moved


@contextmanager
def reference_side() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Inconclusive(CANNOT_RUN, brief(error)) from error
