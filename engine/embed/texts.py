"""Tokenising texts, and cutting those that are too long where sentence-transformers cuts them."""

import copy
import threading
from collections.abc import Sequence
from typing import Any

from specloom.engine.chat.spellings import Spellings
from specloom.engine.chat.template import ChatTemplate
from specloom.engine.schedule.sequence import common_length
from specloom.engine.text.prompts import require_unicode
from specloom.errors import RequestError
from specloom.weights.readers.sentence_files import SentenceSettings

_CHARACTERS = 16  # for each token that is wanted: so much of a long text is tried first
_SEAM = 64  # tokens: more than cutting a text can change


class Texts:
    def __init__(self, tokenizer: Any, settings: SentenceSettings, context: int) -> None:
        self._tokenizer = copy.deepcopy(tokenizer)  # asking for a length changes it, and other threads use the model's
        self._settings = settings
        self._lock = threading.Lock()
        self.longest: int = min(settings.longest or tokenizer.model_max_length, context)
        self._template = None
        if settings.as_chat:
            self._template = tokenizer, Spellings(tokenizer), {"add_generation_prompt": False}

    def encode(self, texts: Sequence[str], prompt: str) -> tuple[list[list[int]], list[int]]:
        """Each text's ids after the prompt, and which of the texts were cut."""
        with self._lock:
            whole = [self._written(self._enough_of(require_unicode(text)), prompt) for text in texts]
            rows = self._ids(whole, self.longest + 1)
            cut = [index for index, row in enumerate(rows) if len(row) > self.longest]
            ending = self._ending(prompt) if cut and self._template else []
            for index, row in zip(cut, self._ids([whole[index] for index in cut], self.longest), strict=True):
                rows[index] = [*row[: max(0, len(row) - len(ending))], *ending[-len(row) :]]
        return rows, cut

    def prompt_length(self, prompt: str) -> int:
        """The tokens at the start of each text that come from the prompt."""
        if self._template:
            raise RequestError("pooling that leaves out the prompt is not implemented for texts that are chats.")
        ((ids,), _) = self.encode([""], prompt)
        return len(ids) - (ids[-1] in self._tokenizer.all_special_ids)

    def _written(self, text: str, prompt: str) -> str:
        if self._template:
            system = [{"role": "system", "content": prompt}] if prompt else []
            text = ChatTemplate(*self._template, []).render([*system, {"role": "user", "content": text}])
        else:
            text = prompt + text
        return text.lower() if self._settings.lower_case else text

    def _ending(self, prompt: str) -> list[int]:
        """What the chat template writes after any text."""
        first, second = self._ids([self._written(text, prompt) for text in ("a", "9")], None)
        return first[len(first) - common_length(reversed(first), reversed(second)) :]

    def _enough_of(self, text: str) -> str:
        """A tokenizer needs over 100 bytes a character, so it gets only as much of a long text as could be kept."""
        wanted = self.longest + _SEAM
        size = _CHARACTERS * wanted
        while size < len(text):
            part = text[-size:] if self._tokenizer.truncation_side == "left" else text[:size]
            if len(self._ids([part], None)[0]) > wanted:
                return part
            size *= 4
        return text

    def _ids(self, texts: list[str], longest: int | None) -> list[list[int]]:
        if not texts:
            return []
        return self._tokenizer(
            texts,
            add_special_tokens=self._template is None,
            truncation=longest is not None,
            max_length=longest,
            return_attention_mask=False,
            return_token_type_ids=False,
            verbose=False,
        )["input_ids"]
