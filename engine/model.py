"""A loaded model."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import torch

from specloom.arguments import blameless, public
from specloom.blocks.stack.decoder import Decoder, Tap
from specloom.engine.chat.request import Request, Requests
from specloom.engine.core import Engine
from specloom.engine.execute.placement import Placement
from specloom.engine.jobs import Completion, ForwardJob, Generation, Job, Piece
from specloom.engine.padded import Output, pad, unpad
from specloom.engine.sampling.sampler import Sampler, SamplingOptions
from specloom.engine.schedule.scheduler import longest_sequence
from specloom.engine.text.detokenizer import Detokenizer
from specloom.engine.text.prompts import Prompt, PromptTooLong, check_ids, is_chat
from specloom.errors import RequestError
from specloom.forking import after_fork
from specloom.registry.factory import Blueprint
from specloom.weights.quantize.precision import Precision
from specloom.weights.tensors import Tensors

if TYPE_CHECKING:
    from specloom.engine.parallel.leader import Leader


@dataclass(frozen=True)
class TextSettings:
    tokenizer: Any
    end_tokens: frozenset[int]
    defaults: SamplingOptions


@dataclass(frozen=True)
class Loaded:
    """All that a second engine over the same weights needs."""

    blueprint: Blueprint
    stacks: Sequence[Decoder]  # the main one, and the draft if that is loaded
    placement: Placement
    precision: Precision
    text: TextSettings
    # Where a draft that was skipped can still be had.
    reopen: Callable[[], Tensors] | None = None
    seed: int | None = None
    lead: "Leader | None" = None  # where there are other ranks


class Model:
    """Made by `specloom.load` or `specloom.from_config`. For inference only; any number of threads may call it."""

    @public
    def __init__(self, loaded: Loaded, engine: Engine) -> None:
        placement = loaded.placement
        text = loaded.text
        self.model_type = loaded.blueprint.model_type
        self.backend: str = placement.backend.name
        self.dtype: torch.dtype = placement.dtype
        self.device: torch.device = placement.device
        self.tokenizer: Any = text.tokenizer
        self.num_parameters: int = engine.runner.decoder.weights.num_parameters
        self._text = text
        self._chat_rules = loaded.blueprint.spec.schema.chat
        self._open: tuple[Loaded, Engine] | None = loaded, engine
        self._renew_requests()
        after_fork(self, Model._renew_requests)  # another thread may have held one of their locks

    def __repr__(self) -> str:
        return f"<specloom.Model {self.model_type}, {self.num_parameters:,} parameters, {self.dtype}, {self.backend}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the weights and caches, and end any other ranks, once any calls in progress have ended."""
        self._open = None

    @public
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
        jobs = [ForwardJob(row, frozenset(tapped + hidden * bool(output_hidden_states))) for row in rows]
        self._run(jobs)

        def gathered(names: list[Tap]) -> tuple[torch.Tensor, ...]:
            return tuple(pad([job.tapped[name] for job in jobs], mask) for name in names)

        logits = pad([job.logits for job in jobs], mask)
        return Output(
            logits,
            gathered(hidden) if output_hidden_states else None,
            None if taps is None else gathered(tapped),
        )

    @public
    def generate(
        self,
        prompt: Prompt,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        **options: Any,
    ) -> Completion:
        """Continue text, token ids or chat messages.

        The other options are top_k, top_p, min_p, repetition_penalty, presence_penalty,
        frequency_penalty, seed, stop, ignore_eos, logprobs, prompt_logprobs, json_schema and, for chat
        messages, chat_template_kwargs, tools, tool_choice, parallel_tool_calls and tool_format.
        One left at None comes from the checkpoint's generation_config.json; failing that, decoding
        is greedy, to the end of the context.
        """
        return self.generate_batch([prompt], max_new_tokens, temperature, **options)[0]

    @public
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
        jobs = [self._job(request, settings) for request in self._requests_for(prompts, settings)]
        self._run(jobs)
        return [Completion.of(job.pieces) for job in jobs]

    @public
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
        return pieces_of(self._engine, self._generation(prompt, settings))

    def _renew_requests(self) -> None:
        self._requests = Requests(self.tokenizer, self._text.end_tokens, self._chat_rules)

    @blameless()
    def _run(self, jobs: Sequence[Job]) -> None:
        self._engine.run(jobs)

    def _opened(self) -> tuple[Loaded, Engine]:
        if (opened := self._open) is None:
            with blameless():
                raise RequestError("this model is closed.")
        return opened

    @property
    def _loaded(self) -> Loaded:
        return self._opened()[0]

    @property
    def _engine(self) -> Engine:
        _, engine = self._opened()
        if self.device.type == "meta":
            with blameless():
                raise RequestError('this model is on the meta device and has no weights. Build it with device="cpu".')
        return engine

    @property
    def _context(self) -> int:
        """The longest sequence that both the model and the memory budget allow."""
        return longest_sequence(self._engine.runner.bounds)

    def _generation(self, prompt: Prompt, options: SamplingOptions) -> Generation:
        return self._job(self._request(prompt, options), options)

    def _requests_for(self, prompts: Iterable[Prompt], options: SamplingOptions) -> list[Request]:
        """A schema is compiled once for all but chat messages, whose grammar depends on what the template wrote."""
        requests = []
        constraint = None
        no_schema = options.model_copy(update={"json_schema": None})
        for prompt in prompts:
            if not isinstance(prompt, Sequence) or is_chat(prompt):
                request = self._request(prompt, options)
            elif constraint is None:
                request = self._request(prompt, options)
                constraint = request.constraint
            else:
                request = replace(self._request(prompt, no_schema), constraint=constraint)
            requests.append(request)
        return requests

    def _request(self, prompt: Prompt, options: SamplingOptions) -> Request:
        if self._requests.tokenizer is not self.tokenizer:
            self._renew_requests()
        needed = int(options.max_new_tokens != 0)
        if isinstance(prompt, Sequence) and prompt and type(prompt[0]) is int:
            self._check_length(len(prompt), needed)  # before each id is looked at
        caches = self._engine.scheduler.policy.prefix_cache
        return self._requests.make(prompt, options, partial(self._room_after, needed=needed), self._context, caches)

    def _job(self, request: Request, options: SamplingOptions) -> Generation:
        ids = request.ids
        room = self._context - len(ids)
        return Generation(
            ids,
            room if options.max_new_tokens is None else min(room, options.max_new_tokens),
            Sampler(options, ids),
            Detokenizer(self.tokenizer, ids, options.stop, request.hidden),
            () if options.ignore_eos else self._text.end_tokens,
            request.boundaries,
            request.answer() if request.answer else None,
            request.constraint.copy() if request.constraint else None,
        )

    def _room_after(self, ids: Sequence[int], needed: int) -> int:
        check_ids(ids, self._engine.runner.bounds.vocabulary)
        self._check_length(len(ids), needed)
        return self._context - len(ids)

    def _check_length(self, length: int, needed: int) -> None:
        longest = self._context
        if length + needed > longest:
            limit = "the context is"
            remedy = ""
            if longest < self._engine.runner.bounds.positions:
                limit = "the memory budget holds"
                remedy = ", raise --memory or use --kv-dtype int8"
            raise PromptTooLong(
                f"the prompt has {length:,} tokens, but {limit} {longest:,}"
                f"{', the answer included' * needed}. Shorten the prompt{remedy}."
            )


def pieces_of(engine: Engine, job: Generation) -> Generator[Piece, None, None]:
    with engine.running([job]):
        while True:
            engine.wait(job, lambda: job.pieces)
            piece = job.pieces.popleft()
            yield piece
            if piece.finish_reason:
                return
