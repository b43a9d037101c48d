"""Guessing the next tokens from what followed the latest ones earlier in the context."""

from collections.abc import Sequence

NGRAM = 3  # tokens; shorter matches are wrong too often to repay a wider step


class Lookup:
    """For one growing list of tokens."""

    def __init__(self) -> None:
        self._follows: dict[tuple[int, ...], int] = {}  # the position after each n-gram's latest occurrence
        self._indexed = NGRAM

    def guess(self, tokens: Sequence[int], most: int) -> list[int]:
        """A longer match earns more guesses, so text that does not repeat pays for few."""
        length = len(tokens)
        for end in range(self._indexed, length):
            self._follows[tuple(tokens[end - NGRAM : end])] = end
        self._indexed = max(self._indexed, length)
        source = self._follows.get(tuple(tokens[-NGRAM:]))
        if source is None:
            return []
        matched = NGRAM
        while matched <= most and matched < source and tokens[source - matched - 1] == tokens[length - matched - 1]:
            matched += 1
        # A match that runs into the end of the text is a cycle, which goes round again.
        return [tokens[source + index % (length - source)] for index in range(min(most, matched - 1))]
