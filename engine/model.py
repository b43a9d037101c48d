"""A loaded model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from specloom.blocks.decoder import Tap
from specloom.engine.detokenizer import Detokenizer
from specloom.engine.jobs import Completion, Generation, Piece, Reading
from specloom.engine.loop import Engine
from specloom.engine.padded import Output, pad, unpad
from specloom.engine.prompts import Prompt, check_ids, encode
from specloom.engine.sampling import Sampler, SamplingOptions
from specloom.errors import RequestError
from specloom.kernels.batch import PAGE_SIZE


@dataclass(frozen=True)
class TextSettings:
    tokenizer: Any
    end_tokens: frozenset[int]
    defaults: SamplingOptions


class Model:
    """Made by `specloom.load` or `specloom.from_config`. For inference only."""

    def __init__(self, model_type: str, engine: Engine, text: TextSettings) -> None:
        placement = engine.runner.placement
        self.model_type = model_type
        self.backend: str = placement.backend.name
        self.dtype: torch.dtype = placement.dtype
        self.device: torch.device = placement.device
        self.tokenizer: Any = text.tokenizer
        self.num_parameters: int = engine.runner.decoder.inventory.num_parameters
        self._text = text
        self._open: Engine | None = engine

    def __repr__(self) -> str:
        return f"<specloom.Model {self.model_type}, {self.num_parameters:,} parameters, {self.dtype}, {self.backend}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the weights and caches, once any calls in progress have ended."""
        self._open = None

    def __call__(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        output_hidden_states: bool = False,
        taps: Sequence[int] | None = None,
    ) -> Output:
        """Logits at every position of [batch, length] ids, padded on the left or the right.

        `taps` names layers, from 0, whose outputs are returned in the same order.
        """
        layers = range(len(self._engine.runner.decoder.layers))
        if taps is not None and not (isinstance(taps, Sequence) and all(type(i) is int and i in layers for i in taps)):
            raise RequestError(f"taps must be a list of layers from 0 to {layers[-1]}, not {taps!r:.60}.")
        tapped = [Tap(layer, "output") for layer in taps or ()]
        hidden = [
            Tap(None, "embedding"),
            *(Tap(layer, "output") for layer in layers[:-1]),
            Tap(None, "final_norm"),
        ]
        rows, mask = unpad(input_ids, attention_mask)
        for row in rows:
            self._room_after(row, needed=0)
        jobs = [Reading(row, frozenset(tapped + hidden * bool(output_hidden_states))) for row in rows]
        self._engine.run(jobs)

        def gathered(names: list[Tap]) -> tuple[torch.Tensor, ...]:
            return tuple(pad([job.tapped[name] for job in jobs], mask) for name in names)

        logits = pad([job.logits for job in jobs], mask)
        return Output(
            logits,
            gathered(hidden) if output_hidden_states else None,
            None if taps is None else gathered(tapped),
        )

    def generate(
        self,
        prompt: Prompt,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        **options: Any,
    ) -> Completion:
        """Continue text, token ids or chat messages.

        The other options are top_k, top_p, min_p, repetition_penalty, presence_penalty,
        frequency_penalty, seed, stop, ignore_eos and chat_template_kwargs. One left at None comes
        from the checkpoint's generation_config.json; failing that, decoding is greedy, to the end
        of the context.
        """
        return self.generate_batch([prompt], max_new_tokens, temperature, **options)[0]

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        **options: Any,
    ) -> list[Completion]:
        """As `generate`, for several prompts at once. The answers are in the same order."""
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise RequestError("generate_batch takes a list of prompts. For one, use generate.")
        settings = self._text.defaults.updated(
            {"max_new_tokens": max_new_tokens, "temperature": temperature, **options}
        )
        jobs = [self._generation(prompt, settings) for prompt in prompts]
        self._engine.run(jobs)
        return [job.completion() for job in jobs]

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        **options: Any,
    ) -> Iterator[Piece]:
        """As `generate`, a piece at a time. Closing or dropping the iterator ends the request."""
        settings = self._text.defaults.updated(
            {"max_new_tokens": max_new_tokens, "temperature": temperature, **options}
        )
        return _pieces(self._engine, self._generation(prompt, settings))

    @property
    def _engine(self) -> Engine:
        if self._open is None:
            raise RequestError("this model is closed.")
        if self.device.type == "meta":
            raise RequestError('this model is on the meta device and has no weights. Build it with device="cpu".')
        return self._open

    def _generation(self, prompt: Prompt, options: SamplingOptions) -> Generation:
        if options.stop and self.tokenizer is None:
            raise RequestError("this model has no tokenizer, so it cannot look for stop strings.")
        ids = encode(prompt, self.tokenizer, options.chat_template_kwargs)
        room = self._room_after(ids, needed=1)
        limit = room if options.max_new_tokens is None else min(room, options.max_new_tokens)
        text = Detokenizer(self.tokenizer, ids, options.stop)
        return Generation(ids, limit, Sampler(options, ids), text, () if options.ignore_eos else self._text.end_tokens)

    def _room_after(self, ids: Sequence[int], needed: int) -> int:
        bounds = self._engine.runner.bounds
        check_ids(ids, bounds.vocabulary)
        longest = min([bounds.positions, *(pages * PAGE_SIZE for pages in bounds.pages.values())])
        if len(ids) + needed > longest:
            limit = "the context is" if longest == bounds.positions else "this machine's free memory holds"
            raise RequestError(
                f"the prompt has {len(ids):,} tokens, but {limit} {longest:,}"
                f"{', the answer included' * needed}. Shorten the prompt."
            )
        return longest - len(ids)


def _pieces(engine: Engine, job: Generation) -> Iterator[Piece]:
    with engine.running([job]):
        while True:
            engine.wait(job, lambda: job.pieces)
            piece = job.pieces.popleft()
            yield piece
            if piece.finish_reason:
                return
