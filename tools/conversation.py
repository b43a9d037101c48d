"""A chat that goes on, within the context."""

from collections.abc import Generator, Mapping, Sequence
from typing import Any

from specloom.engine.jobs import Generation, Piece
from specloom.engine.model import Model, pieces_of
from specloom.engine.text.prompts import PromptTooLong


class Conversation:
    def __init__(self, model: Model, options: Mapping[str, Any], system: str = "") -> None:
        self._model = model
        self._options = model._text.defaults.updated(options)
        self.system = system
        self.messages: list[dict[str, str]] = []  # the user's and the assistant's, in turn

    def ask(self, text: str) -> tuple[Generator[Piece, None, None], int]:
        """The answer, and how many of the oldest turns have been forgotten to make room for it."""
        context = self._model._context
        turns = len(self.messages) // 2
        needed = min(context // 4, self._options.max_new_tokens or context)
        # Forgetting loses the cached prefix, so it is done seldom and amply: half of the turns at a time.
        for forgotten in (turns - (turns >> halvings) for halvings in range(turns.bit_length() + 1)):
            try:
                job = self._job(forgotten, text)
            except PromptTooLong:
                if forgotten == turns:
                    raise
                continue
            if context - len(job.sequence.tokens) >= needed:
                break
        del self.messages[: 2 * forgotten]
        return pieces_of(self._model._engine, job), forgotten

    def record(self, text: str, answer: Sequence[Piece]) -> None:
        """An answer that was cut short is kept as far as it went."""
        reply = {"role": "assistant", "content": "".join(piece.text for piece in answer)}
        if reasoning := "".join(piece.reasoning for piece in answer):
            reply["reasoning_content"] = reasoning
        self.messages += [{"role": "user", "content": text}, reply]

    def _job(self, forgotten: int, text: str) -> Generation:
        system = [{"role": "system", "content": self.system}] if self.system else []
        messages = [*system, *self.messages[2 * forgotten :], {"role": "user", "content": text}]
        return self._model._generation(messages, self._options)
