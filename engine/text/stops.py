"""Looking for stop strings in an answer as it arrives."""

from collections.abc import Sequence


class StopStrings:
    """Passes text on, up to the first stop string, and holds back what may be the start of one.

    Special tokens are not in the text, but a stop string may spell them, as it may in transformers. So two texts are
    searched: the one that is shown, and the same with those spellings put in.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self._spellings: list[tuple[int, str]] = []  # each with its place in the held text
        self.found: str | None = None
        self.active = True  # until it is, text only passes through

    def add(self, text: str, uncertain: str) -> str:
        """`uncertain` follows `text` if the answer ends here. It is searched, but passed on only before a stop."""
        if not (self._stops and self.active):
            return text
        self._held += text
        shown = self._held + uncertain
        spelled, places = self._spelled(shown)
        ends = [(start, stop) for stop in self._stops if (start := shown.find(stop)) >= 0]
        if self._spellings:
            ends += [(places[start], stop) for stop in self._stops if (start := spelled.find(stop)) >= 0]
        if ends:
            end, self.found = min(ends)
            return shown[:end]
        end = self._start_of_stop(self._held)
        if self._spellings:
            start = self._start_of_stop(self._spelled(self._held)[0])
            end = min(end, places[start])
            self._forget_spellings_before(start)
        passed = self._held[:end]
        self._held = self._held[end:]
        self._spellings = [(place - end, spelling) for place, spelling in self._spellings]
        return passed

    def add_hidden(self, spelling: str, uncertain: str) -> str:
        """A token that has no text."""
        if not (self._stops and self.active):
            return ""
        self._spellings.append((len(self._held) + len(uncertain), spelling))
        return self.add("", uncertain)

    def finish(self, text: str) -> str:
        passed = self.add(text, "")
        return passed if self.found else passed + self._held

    def _spelled(self, shown: str) -> tuple[str, list[int]]:
        """With the spellings put in; and the place in `shown` of each character, and of the end."""
        parts: list[str] = []
        places: list[int] = []
        done = 0
        for place, spelling in self._spellings:
            if place > len(shown):  # it follows text that is still uncertain
                break
            parts += [shown[done:place], spelling]
            places += [*range(done, place), *[place] * len(spelling)]
            done = place
        return "".join([*parts, shown[done:]]), [*places, *range(done, len(shown) + 1)]

    def _forget_spellings_before(self, start: int) -> None:
        """`start` is a place in the spelled text."""
        spelled = 0
        while self._spellings:
            place, spelling = self._spellings[0]
            spelled += len(spelling)
            if place + spelled > start:
                break
            del self._spellings[0]

    def _start_of_stop(self, text: str) -> int:
        """Where the longest ending of `text` begins that could grow into a stop string."""
        starts = (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in self._stops))
        return next(starts, len(text))
