"""From a prompt and its options to a job for the engine. Any thread may call it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from specloom.engine.chat.attachments import Attachments, has_images
from specloom.engine.chat.media import refuse_media
from specloom.engine.chat.request import Request, Requests
from specloom.engine.chat.spellings import Spellings
from specloom.engine.embed.embedder import Embedder
from specloom.engine.jobs import Generation
from specloom.engine.load.loaded import TextSettings
from specloom.engine.sampling.sampler import Sampler, SamplingOptions
from specloom.engine.schedule.cache_manager import longest_sequence
from specloom.engine.text.detokenizer import Detokenizer
from specloom.engine.text.prompts import Prompt, PromptTooLong, check_ids, is_chat
from specloom.engine.vision.images import Images
from specloom.errors import CheckpointError, RequestError
from specloom.forking import after_fork
from specloom.kernels.batch import Bounds
from specloom.registry.factory import Blueprint


class InputProcessor:
    def __init__(
        self, text: TextSettings, blueprint: Blueprint, bounds: Bounds, prefix_cache: bool, images: Images | None
    ) -> None:
        self.images = images
        self.has_head = blueprint.decoder.head.options.logits
        self.defaults = text.defaults  # from the checkpoint's generation_config.json
        self.context = longest_sequence(bounds)  # tokens: what both the model and the memory budget allow
        self._end_tokens = text.end_tokens
        self._rules = blueprint.spec.schema.chat
        self._embedding = text.embedding
        self._hidden_size = blueprint.builder.hidden.size
        self._bounds = bounds
        self._prefix_cache = prefix_cache
        self.use_tokenizer(text.tokenizer)
        after_fork(self, InputProcessor._forget_other_threads)

    @property
    def tokenizer(self) -> Any:
        return self._requests.tokenizer

    @property
    def spellings(self) -> Spellings:
        return self._requests.spellings

    def use_tokenizer(self, tokenizer: Any) -> None:
        self._requests = Requests(tokenizer, self._end_tokens, self._rules)
        self._embedder: Embedder | None = None

    @property
    def embedder(self) -> Embedder:
        if isinstance(self._embedding, str):
            raise CheckpointError(self._embedding)
        if self._embedder is None:
            self._embedder = Embedder(self._embedding, self._hidden_size, self.tokenizer, self.context, self.check)
        return self._embedder

    def require_head(self) -> None:
        if not self.has_head:
            raise RequestError(
                "this model has no head, so it cannot generate: it gives embeddings. "
                "Use model.embed, specloom embed or /v1/embeddings."
            )

    def options(self, given: Mapping[str, Any]) -> SamplingOptions:
        """Checks them, and fills in the checkpoint's defaults."""
        refuse_media(given)
        options = self.defaults.updated(given)
        for name, ids in (("logit_bias", options.logit_bias), ("stop_token_ids", options.stop_token_ids)):
            if (last := max(ids, default=0)) >= self._bounds.vocabulary:
                raise RequestError(
                    f"{name}: token id {last} is outside the vocabulary, which ends at {self._bounds.vocabulary - 1}."
                )
        return options

    def generation(self, prompt: Prompt, options: SamplingOptions) -> Generation:
        return self.job(self.request(prompt, options), options)

    def request(self, prompt: Prompt, options: SamplingOptions) -> Request:
        """Applies the chat template, tokenises, and compiles any grammar."""
        self.require_head()
        answer_tokens = 0 if options.max_new_tokens == 0 else 1
        if isinstance(prompt, Sequence) and prompt and type(prompt[0]) is int:
            self._check_length(len(prompt), answer_tokens)  # before each id is looked at
        check = partial(self.check, answer_tokens=answer_tokens)
        return self._made(prompt, options, check, self.context, self._prefix_cache)

    def tokens(self, prompt: Prompt, options: SamplingOptions, longest: int) -> list[int]:
        """The ids of a prompt that need not fit the context. One of far more than `longest` tokens is refused."""
        return self._made(prompt, options, lambda ids: None, longest, False).ids

    def _made(
        self, prompt: Any, options: SamplingOptions, check: Callable[[list[int]], None], longest: int, caches: bool
    ) -> Request:
        images = self.images
        if images is None or self.tokenizer is None or not (is_chat(prompt) and any(map(has_images, prompt))):
            return self._requests.make(prompt, options, check, longest, caches)
        attachments = Attachments(prompt)
        marker, shown = images.shown(attachments.images, self.tokenizer, longest)
        attachments.write_as(marker, [image.text for image in shown])
        request = self._requests.make(attachments.messages, options, check, longest, caches, attachments)
        pieces = [piece for index in attachments.order or () for piece in shown[index].pieces]
        return replace(request, given=partial(images.placed, request.ids, pieces))

    def requests(self, prompts: Iterable[Prompt], options: SamplingOptions) -> list[Request]:
        """A schema is compiled once for all but chat messages, whose grammar depends on what the template wrote."""
        requests = []
        constraint = None
        no_schema = options.model_copy(update={"json_schema": None, "regex": None})
        for prompt in prompts:
            if not isinstance(prompt, Sequence) or is_chat(prompt):
                request = self.request(prompt, options)
            elif constraint is None:
                request = self.request(prompt, options)
                constraint = request.constraint
            else:
                request = replace(self.request(prompt, no_schema), constraint=constraint)
            requests.append(request)
        return requests

    def job(self, request: Request, options: SamplingOptions) -> Generation:
        """One answer to the request."""
        ids = request.ids
        room = self.context - len(ids)
        text = Detokenizer(self.tokenizer, ids, options.stop, request.hidden)
        text.flag(request.controls)
        ends = {*options.stop_token_ids, *(() if options.ignore_eos else (*self._end_tokens, *request.ends))}
        return Generation(
            ids,
            room if options.max_new_tokens is None else min(room, options.max_new_tokens),
            Sampler(options, ids),
            text,
            ends,
            request.boundaries,
            request.answer() if request.answer else None,
            request.constraint.copy(ends) if request.constraint else None,
        ).with_given(request.given() if request.given else None)

    def check(self, ids: Sequence[int], answer_tokens: int = 0) -> None:
        """Refuses ids that are outside the vocabulary, or that leave the context no room for `answer_tokens`."""
        check_ids(ids, self._bounds.vocabulary)
        self._check_length(len(ids), answer_tokens)

    def _check_length(self, length: int, answer_tokens: int) -> None:
        if length + answer_tokens <= self.context:
            return
        limit = f"the context is {self.context:,}"
        remedy = "Shorten the prompt"
        if self.context < self._bounds.positions:
            limit = f"the memory budget holds {self.context:,}"
            remedy += ", raise --memory or use --kv-dtype int8"
        if answer_tokens:
            limit += ", the answer included"
        raise PromptTooLong(f"the prompt has {length:,} tokens, but {limit}. {remedy}.", length)

    def _forget_other_threads(self) -> None:
        """One of them may have held a lock of `Requests` when the process forked."""
        self.use_tokenizer(self.tokenizer)
