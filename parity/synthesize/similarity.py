"""What the reference's code has in common with the code behind each registered spec.

Modeling files are mostly copied from one another, so a rare line that two share is a sign of shared mathematics.
This only orders the search: whatever it suggests must still agree with the reference.
"""

import inspect
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import transformers
from transformers.models.auto.configuration_auto import model_type_to_module_name

from specloom.parity.configs.fields import text_model_code
from specloom.parity.reference import Reference
from specloom.registry.spec import Spec

Specs = int  # a set of the library's specs, with a bit for each

_PROSE = re.compile(r'""".*?"""|#[^\n]*', re.S)
_CLASS_NAME = re.compile(r"\b[A-Z]\w+")


class CodeSimilarity:
    def __init__(self, reference: Reference, specs: Sequence[Spec]) -> None:
        self._lines = {spec: _stock_lines(spec.model_type) for spec in specs}
        self._holders: dict[str, Specs] = defaultdict(int)
        for index, lines in enumerate(self._lines.values()):
            for line in lines:
                self._holders[line] |= 1 << index
        self._own = frozenset[str]()
        with suppress(OSError, TypeError):  # a class may have no source
            self._own = _lines_of(Path(inspect.getfile(reference.model_class)))
        self._rarity = {
            line: math.log((len(specs) + 1) / holders.bit_count()) for line, holders in self._holders.items()
        }

    def distance(self, base: Spec) -> float:
        """From 0 to 1, weighted by how rare each line is. Lines that only the reference has are ignored."""
        theirs = self._lines[base]
        if not theirs:
            return 1
        own = self._own & self._rarity.keys()
        return _weight(own ^ theirs, self._rarity) / (_weight(own | theirs, self._rarity) or 1)

    def shares_code(self, base: Spec) -> bool:
        return bool(self._own) and self._own == self._lines[base]

    def code_diff(self, base: Spec) -> "CodeDiff":
        theirs = self._lines[base]
        gained = {self._holders[line] for line in self._own - theirs}
        lost = {self._holders[line] for line in theirs - self._own}
        return CodeDiff(frozenset(gained - {0}), frozenset(lost))


class CodeDiff:
    """The lines in which the reference differs from one spec's code. Each is kept as the set of specs that have it."""

    def __init__(self, gained: frozenset[Specs], lost: frozenset[Specs]) -> None:
        self._gained = gained
        self._lost = lost

    def in_favour(self, users: Specs) -> float:
        """From 0 to 1: how well some new line singles out the specs that use a node."""
        return _best_overlap(users, self._gained)

    def against(self, users: Specs) -> float:
        """From 0 to 1: how well some removed line singles out the specs that use a node."""
        return _best_overlap(users, self._lost)


@cache
def _best_overlap(users: Specs, sets: frozenset[Specs]) -> float:
    return max(((users & each).bit_count() / (users | each).bit_count() for each in sets), default=0.0)


def _weight(lines: Iterable[str], rarity: Mapping[str, float]) -> float:
    return sum(rarity[line] for line in lines)


def _stock_lines(model_type: str) -> frozenset[str]:
    name = model_type_to_module_name(model_type)
    with suppress(OSError):
        return _lines_of(Path(transformers.__file__).parent / "models" / name / f"modeling_{name}.py")
    return frozenset()


@cache
def _lines_of(path: Path) -> frozenset[str]:
    """The lines of a file, without what differs between copies: prose, spacing and the names of classes."""
    code = _CLASS_NAME.sub("X", _PROSE.sub("", text_model_code(path.read_text(errors="replace"))))
    return frozenset("".join(line.split()) for line in code.splitlines() if not line.startswith(("from ", "import ")))
