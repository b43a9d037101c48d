"""A loaded model, as users see it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch

from specloom.arguments import blameless, public
from specloom.blocks.core.inputs import TOKEN_TYPES
from specloom.blocks.stack.decoder import Tap
from specloom.engine.chat.media import medium_in, refuse_media
from specloom.engine.config import ModelConfig
from specloom.engine.core import Engine
from specloom.engine.given import Given, GivenRows
from specloom.engine.inputs import InputProcessor
from specloom.engine.jobs import Completion, ForwardJob, Piece
from specloom.engine.load.loaded import Loaded
from specloom.engine.padded import Output, pad, token_types, unpad
from specloom.engine.text.prompts import Prompt
from specloom.engine.vision import pixels
from specloom.engine.vision.images import Images
from specloom.engine.vision.pictures import with_files_read
from specloom.errors import RequestError
from specloom.registry.export.picture import picture


class Model:
    """Made by `specloom.load` or `specloom.from_config`. For inference only; any number of threads may call it."""

    @public
    def __init__(self, loaded: Loaded, engine: Engine) -> None:
        blueprint = loaded.blueprint
        self.model_type = blueprint.model_type
        self.backend: str = loaded.placement.backend.name
        self.dtype: torch.dtype = loaded.placement.dtype
        self.device: torch.device = loaded.placement.device
        self.num_parameters: int = blueprint.decoder.weights.num_parameters
        self.config = ModelConfig(blueprint.scope)
        prefix_cache = engine.stepper.scheduler.policy.prefix_cache
        images = Images(loaded.tower, engine.runner, blueprint.ranks, prefix_cache) if loaded.tower else None
        self._inputs = InputProcessor(loaded.text, blueprint, engine.runner.bounds, prefix_cache, images)
        self._open: tuple[Loaded, Engine] | None = loaded, engine

    @property
    def tokenizer(self) -> Any:
        """None if the checkpoint has none. Another may be assigned."""
        return self._inputs.tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: Any) -> None:
        self._inputs.use_tokenizer(tokenizer)

    def __repr__(self) -> str:
        return f"<specloom.Model {self.model_type}, {self.num_parameters:,} parameters, {self.dtype}, {self.backend}>"

    def _repr_svg_(self) -> str:
        """A notebook shows this picture of the architecture."""
        return picture(loaded_of(self).blueprint)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the weights and caches, and end any other ranks, once any calls in progress have ended."""
        self._open = None
        self._inputs.images = None

    @public
    def __call__(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        output_hidden_states: bool = False,
        taps: Sequence[int] | None = None,
        **inputs: Any,
    ) -> Output:
        """Logits at every position of [batch, length] ids, padded on the left or the right.

        `taps` names layers, from 0, whose outputs are returned in the same order.
        A model with a vision tower also takes what its processor returns, such as `pixel_values`.
        An encoder has no logits, and gives `last_hidden_state`.
        """
        engine = engine_of(self)
        types = engine.runner.decoder.embedding.options.token_types
        known = {*pixels.IMAGE_INPUTS, *pixels.TOKEN_TYPES} if self._inputs.images else set()
        if types:
            known.add("token_type_ids")
        others = {name: value for name, value in inputs.items() if name not in known}
        refuse_media(others)
        if unknown := [name for name, value in others.items() if value is not None and not medium_in(name)]:
            raise RequestError(f"{unknown[0]} is not an input of this model. It takes input_ids and attention_mask.")
        layers = range(len(engine.runner.decoder.layers))
        if taps is not None and not (isinstance(taps, Sequence) and all(type(i) is int and i in layers for i in taps)):
            raise RequestError(f"taps must be a list of layers from 0 to {layers[-1]}, not {taps!r:.60}.")
        tapped = [Tap(layer, "output") for layer in taps or ()]
        hidden = [
            Tap(None, "embedding"),
            *(Tap(layer, "output") for layer in layers[:-1]),
            Tap(None, "final_norm"),
        ]
        rows, mask = unpad(input_ids, attention_mask)
        given: Sequence[Given | None] = [None] * len(rows)
        if self._inputs.images and any(inputs.get(name) is not None for name in pixels.IMAGE_INPUTS):
            given = self._inputs.images.placed_in(rows, inputs)
        elif types and inputs.get("token_type_ids") is not None:
            given = [GivenRows({TOKEN_TYPES: own}) for own in token_types(inputs["token_type_ids"], mask, types)]
        wanted = frozenset([*tapped, *hidden] if output_hidden_states else tapped)
        jobs = [ForwardJob(row, wanted).with_given(own) for row, own in zip(rows, given, strict=True)]
        for job in jobs:
            self._inputs.check(job.sequence.tokens)
        with blameless():
            engine.run(jobs)

        def gathered(names: list[Tap]) -> tuple[torch.Tensor, ...]:
            return tuple(pad([job.tapped[name] for job in jobs], mask) for name in names)

        logits = pad([job.logits for job in jobs], mask)
        return Output(
            logits if self._inputs.has_head else logits[..., :0],
            gathered(hidden) if output_hidden_states else None,
            None if taps is None else gathered(tapped),
            None if self._inputs.has_head else logits,
        )

    @public
    def embed(
        self,
        texts: Iterable[str | Sequence[int]],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
    ) -> torch.Tensor:
        """float32 [texts, width], pooled and normalised as the checkpoint's sentence-transformers files say.

        `prompt` goes before each text, and `prompt_name`, such as "query", picks one of the checkpoint's own.
        A text that is too long is cut, with a warning. `dimensions` keeps only so many of each vector's values.
        """
        engine = engine_of(self)
        embedder = self._inputs.embedder
        embedder.check_dimensions(dimensions)
        jobs, _ = embedder.jobs(texts, prompt, prompt_name)
        with blameless():
            engine.run(jobs)
        return embedder.vectors(jobs, dimensions)

    @public
    def generate(
        self,
        prompt: Prompt,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        **options: Any,
    ) -> Completion:
        """Continue text, token ids or chat messages.

        With a vision tower, a message's content may hold parts such as {"type": "image", "image": picture}.

        The other options are top_k, top_p, min_p, repetition_penalty, presence_penalty,
        frequency_penalty, logit_bias, seed, stop, stop_token_ids, min_tokens, ignore_eos, logprobs,
        prompt_logprobs, json_schema, regex and, for chat messages, chat_template_kwargs, reasoning_effort,
        continue_final_message, tools, tool_choice, parallel_tool_calls and tool_format.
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
        settings = self._inputs.options({"max_new_tokens": max_new_tokens, "temperature": temperature, **options})
        engine = engine_of(self)
        requests = self._inputs.requests(map(self._with_files_read, prompts), settings)
        jobs = [self._inputs.job(request, settings) for request in requests]
        with blameless():
            engine.run(jobs)
        return [Completion.of(job.pieces) for job in jobs]

    @public
    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        **options: Any,
    ) -> Iterator[Piece]:
        """As `generate`, a piece at a time. Closing or dropping the iterator ends the request.

        A stream runs at most a few pieces ahead of its reader, and then pauses.
        """
        settings = self._inputs.options({"max_new_tokens": max_new_tokens, "temperature": temperature, **options})
        engine = engine_of(self)
        return engine.stream(self._inputs.generation(self._with_files_read(prompt), settings))

    def _with_files_read(self, prompt: Prompt) -> Prompt:
        return with_files_read(prompt) if self._inputs.images else prompt


# The commands, the server and the fuzzer reach a model's parts through these. They are not public.


def engine_of(model: Model) -> Engine:
    _, engine = _opened(model)
    if model.device.type == "meta":
        with blameless():
            raise RequestError('this model is on the meta device and has no weights. Build it with device="cpu".')
    return engine


def inputs_of(model: Model) -> InputProcessor:
    return model._inputs


def loaded_of(model: Model) -> Loaded:
    loaded, _ = _opened(model)
    return loaded


def _opened(model: Model) -> tuple[Loaded, Engine]:
    if (opened := model._open) is None:
        with blameless():
            raise RequestError("this model is closed.")
    return opened
