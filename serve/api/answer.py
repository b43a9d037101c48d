"""What every API's answer does: it counts tokens, and writes events as one response or as a stream."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

from specloom.engine.jobs import Piece
from specloom.serve.api.events import Event, events_of
from specloom.serve.api.query import Query
from specloom.serve.api.vocabulary import Vocabulary

Choices = Mapping[int, list[Event]]  # the next events of some choices, by index


@dataclass(frozen=True)
class Served:
    """The model, as far as an answer needs to know it."""

    name: str
    context: int  # tokens
    vocabulary: Vocabulary


class Answer(ABC):
    """For one request. Its choices are in the order of their prompts, n for each."""

    def __init__(self, served: Served, query: Query, prompts: list[list[int]]) -> None:
        self._served = served
        self._query = query
        self._prompts = prompts
        self.prompt_tokens = sum(map(len, prompts))
        self.lengths = [0] * query.choices  # tokens, by choice
        self._reasoning_tokens = 0
        self._cached = [0] * query.choices

    @property
    def cached_tokens(self) -> int:
        """A prompt counts once, so what its later choices take from its first does not."""
        return sum(self._cached[:: self._query.n])

    def whole(self, pieces: Mapping[int, list[Piece]]) -> str:
        return self._whole(self._read(pieces))

    def events(self, pieces: Mapping[int, list[Piece]]) -> str:
        return self._streamed(self._read(pieces))

    @abstractmethod
    def opening(self) -> str: ...

    @abstractmethod
    def keep_alive(self) -> str:
        """What this API's clients take as a sign of life."""

    @abstractmethod
    def closing(self) -> str: ...

    @abstractmethod
    def _whole(self, choices: Choices) -> str: ...

    @abstractmethod
    def _streamed(self, choices: Choices) -> str: ...

    def _read(self, pieces: Mapping[int, list[Piece]]) -> Choices:
        for index, new in pieces.items():
            self.lengths[index] += sum([len(piece.token_ids) for piece in new])
            self._reasoning_tokens += sum([len(piece.token_ids) for piece in new if piece.reasoning])
            self._cached[index] = new[0].cached_tokens
        return {index: events_of(new) for index, new in pieces.items()}
