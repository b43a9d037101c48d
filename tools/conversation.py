"""A chat that goes on, within the context."""

import base64
import json
import os
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from specloom.engine.chat.media import refusal
from specloom.engine.jobs import Generation, Piece
from specloom.engine.model import Model, engine_of, inputs_of
from specloom.engine.text.prompts import PromptTooLong
from specloom.engine.vision.pictures import read_file
from specloom.errors import RequestError


class Conversation:
    def __init__(self, model: Model, options: Mapping[str, Any], system: str = "") -> None:
        self._model = model
        self._options = inputs_of(model).options(options)
        self.system = system
        self._attached: list[dict[str, str]] = []  # images, for the next message
        self._sent: list[dict[str, str]] = []  # those of the message that is being answered
        self._messages: list[dict[str, Any]] = []  # the user's and the assistant's, in turn
        self._forgotten = 0  # the oldest turns, which the model no longer sees

    def attach(self, path: str) -> None:
        """The image is kept as data, so that a saved conversation needs no other file."""
        inputs = inputs_of(self._model)
        if not path:
            raise RequestError("name the image's file, as in /image photo.jpg.")
        if inputs.images is None:
            raise refusal(path, "image")
        data = read_file(path if os.path.exists(path) else path.strip("'\""))  # a terminal quotes a dropped file
        inputs.images.shown([(data, path)], self._model.tokenizer, inputs.context)
        self._attached.append({"type": "image", "url": f"data:image/*;base64,{base64.b64encode(data).decode()}"})

    def ask(self, text: str) -> tuple[Generator[Piece, None, None], int]:
        """The answer, and how many more of the oldest turns have been forgotten to make room for it."""
        self._sent = self._attached
        self._attached = []
        context = inputs_of(self._model).context
        turns = len(self._messages) // 2 - self._forgotten
        needed = min(context // 4, self._options.max_new_tokens or context)
        # Forgetting loses the cached prefix, so it is done seldom and amply: half of the turns at a time.
        for halvings in range(turns.bit_length() + 1):
            kept = turns // 2**halvings
            try:
                job = self._job(kept, text)
            except PromptTooLong:
                if kept == 0:
                    raise
                continue
            if context - len(job.sequence.tokens) >= needed:
                break
        self._forgotten += turns - kept
        return engine_of(self._model).stream(job), turns - kept

    def record(self, text: str, answer: Sequence[Piece]) -> None:
        """An answer that was cut short is kept as far as it went."""
        reply = {"role": "assistant", "content": "".join(piece.text for piece in answer)}
        if reasoning := "".join(piece.reasoning for piece in answer):
            reply["reasoning_content"] = reasoning
        self._messages += [self._question(text), reply]

    def clear(self) -> None:
        self._messages = []
        self._attached = []
        self._forgotten = 0

    def save(self, name: str) -> None:
        """Writes every message, forgotten or not, to a new file that only the user can read."""
        if not self._messages:
            raise RequestError("there is no conversation to save yet.")
        path = os.path.expanduser(name)
        if os.path.lexists(path):
            raise RequestError(f"{name} already exists. Give another name.")
        text = json.dumps(self._with_system(self._messages), indent=2, ensure_ascii=False)
        try:
            with TemporaryDirectory(prefix=".saving-", dir=os.path.dirname(path) or ".") as folder:
                partial = Path(folder, "messages.json")
                partial.touch(mode=0o600)
                partial.write_text(text + "\n", encoding="utf-8")
                partial.rename(path)
        except OSError as error:
            raise RequestError(f"{name} cannot be written: {error.strerror}.") from error
        except ValueError as error:  # a null character in the name, or a system prompt that is not Unicode
            raise RequestError(f"{name} cannot be written: {error}.") from error

    def _job(self, turns: int, text: str) -> Generation:
        """The request for an answer to `text` that sees only the latest `turns`."""
        latest = self._messages[len(self._messages) - 2 * turns :]
        messages = self._with_system([*latest, self._question(text)])
        return inputs_of(self._model).generation(messages, self._options)

    def _question(self, text: str) -> dict[str, Any]:
        return {"role": "user", "content": [*self._sent, {"type": "text", "text": text}] if self._sent else text}

    def _with_system(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if not self.system:
            return messages
        return [{"role": "system", "content": self.system}, *messages]
