"""A request's biases and penalties, kept ready for ops.DrawTokens. Counting a token changes one entry."""

from collections.abc import Iterable, Mapping

import numpy as np

_BIAS, _PENALTY, _COST = range(3)


class Adjustments:
    def __init__(self, width: int, biases: Mapping[int, float], repetition_penalty: float) -> None:
        """Tokens from `width` on are ignored: a head may have fewer rows than the vocabulary."""
        self._width = width
        self._repetition_penalty = repetition_penalty
        self._entry_of: dict[int, int] = {}
        self._tokens = np.empty(0, np.int32)
        self._values = np.empty((0, 3), np.float32)
        entries = self._entries(biases)
        self._values[entries, _BIAS] = [bias for token, bias in biases.items() if token < width]

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        count = len(self._entry_of)
        return self._tokens[:count], self._values[:count]

    def note_prompt(self, tokens: Iterable[int]) -> None:
        if self._repetition_penalty != 1:
            entries = self._entries(set(tokens))
            self._values[entries, _PENALTY] = self._repetition_penalty

    def note_answer(self, token: int, cost: float) -> None:
        for entry in self._entries([token]):
            self._values[entry, _PENALTY] = self._repetition_penalty
            self._values[entry, _COST] = cost

    def _entries(self, tokens: Iterable[int]) -> list[int]:
        """A new entry changes nothing until it is written."""
        tokens = [token for token in tokens if token < self._width]
        entries = [self._entry_of.setdefault(token, len(self._entry_of)) for token in tokens]
        if len(self._entry_of) > len(self._tokens):
            more = len(self._entry_of)
            self._tokens = np.concatenate([self._tokens, np.empty(more, np.int32)])
            self._values = np.concatenate([self._values, np.tile(np.array([0, 1, 0], np.float32), (more, 1))])
        self._tokens[entries] = tokens
        return entries
