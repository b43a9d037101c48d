"""From texts to jobs for the engine, and from those jobs to vectors. Any thread may call it."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from specloom.engine.embed.pooling import Pooling
from specloom.engine.embed.texts import Texts
from specloom.engine.text.prompts import require_unicode, token_ids
from specloom.errors import RequestError, did_you_mean
from specloom.weights.readers.sentence_files import SentenceSettings

_log = logging.getLogger("specloom")


class Embedder:
    def __init__(
        self, settings: SentenceSettings, width: int, tokenizer: Any, context: int, check: Callable[[list[int]], None]
    ) -> None:
        """`width` is that of the hidden states, and `check` refuses token ids that the model cannot take."""
        self._settings = settings
        self._pooled_width = width * len(settings.modes)
        self._tokenizer = tokenizer
        self._context = context
        self._check = check
        self.width = self.vectors([]).shape[1]

    def jobs(
        self, inputs: Iterable[Any], prompt: str | None = None, prompt_name: str | None = None
    ) -> tuple[list[Pooling], list[int]]:
        """A job for each text or list of token ids, and which of the texts were cut. Ids are taken as they are."""
        if isinstance(inputs, bytes | Mapping) or not isinstance(inputs, Iterable):
            raise RequestError(f"texts must be a list of texts, not a {type(inputs).__name__}.")
        items = [inputs] if isinstance(inputs, str) else list(inputs)
        prompt = self._prompt(prompt, prompt_name)
        places = [index for index, item in enumerate(items) if isinstance(item, str)]
        rows, cut = self._texts.encode([items[index] for index in places], prompt) if places else ([], [])
        first = self._texts.prompt_length(prompt) if places and prompt and not self._settings.pools_prompt else 0
        encoded = dict(zip(places, rows, strict=True))
        jobs = []
        for index, item in enumerate(items):
            try:
                ids = encoded[index] if index in encoded else _ids(item)
                self._check(ids)
            except RequestError as error:
                raise RequestError(f"text {index}: {error}") from None
            jobs.append(Pooling(ids, self._settings.modes, first if index in encoded else 0))
        if cut:
            notice = "%d of %d texts were cut to the model's limit of %d tokens."
            _log.warning(notice, len(cut), len(items), self._texts.longest)
        return jobs, [places[index] for index in cut]

    def check_dimensions(self, dimensions: int | None) -> None:
        if dimensions is not None and (type(dimensions) is not int or not 1 <= dimensions <= self.width):
            raise RequestError(f"dimensions must be a whole number from 1 to {self.width:,}, not {dimensions!r:.40}.")

    def vectors(self, jobs: Sequence[Pooling], dimensions: int | None = None) -> Tensor:
        """Of jobs that have ended. With `dimensions`, a vector that had unit length has it again once it is cut."""
        pooled = [job.vector for job in jobs if job.vector is not None]
        x = torch.stack(pooled) if pooled else torch.empty(0, self._pooled_width, dtype=torch.float32, device="cpu")
        for stage in self._settings.stages:
            x = stage(x)
        x = x[:, : self._settings.dimensions]
        if dimensions is not None and F.normalize in self._settings.stages[-1:]:
            return F.normalize(x[:, :dimensions])
        return x[:, :dimensions].contiguous()

    @cached_property
    def _texts(self) -> Texts:
        if self._tokenizer is None:
            raise RequestError("this model has no tokenizer, so each of the texts must be a list of token ids.")
        return Texts(self._tokenizer, self._settings, self._context)

    def _prompt(self, prompt: str | None, name: str | None) -> str:
        prompts = self._settings.prompts
        if prompt is not None and name is not None:
            raise RequestError("prompt and prompt_name exclude each other. Give one.")
        if name is None:
            return self._settings.default_prompt if prompt is None else require_unicode(prompt)
        if name not in prompts:
            advice = did_you_mean(name, prompts) or f" It has {', '.join(prompts) or 'none'}."
            raise RequestError(f"prompt_name: this model has no prompt named {name!r:.60}.{advice}")
        return prompts[name]


def _ids(item: Any) -> list[int]:
    values = item.tolist() if hasattr(item, "tolist") else item
    if not isinstance(values, list | tuple):
        raise RequestError(f"it must be text or a list of token ids, not {item!r:.40}.")
    return token_ids(values)
