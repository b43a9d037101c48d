"""What the reference's code has in common with the code behind each registered spec.

Modeling files are mostly copied from one another, so a rare line that two share is a sign of shared mathematics.
This only orders the search: whatever it suggests must still agree with the reference.
"""

import ast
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

KIN_DESCENT = 0.25
KIN_DISTANCE = 0.35
_MAX_GENERATIONS = 3

_PROSE = re.compile(r'""".*?"""|#[^\n]*', re.S)
_CLASS_NAME = re.compile(r"\b[A-Z]\w+")
# Classes that say nothing of the text model's mathematics, or that nearly all families take from one.
_UNTELLING = re.compile("Vision|Audio|Image|Video|Process|Classification|Question|Output|PreTrained|RMSNorm|Rotary")


class CodeSimilarity:
    def __init__(self, reference: Reference, specs: Sequence[Spec]) -> None:
        self._lines = {spec: _stock_lines(spec.model_type) for spec in specs}
        self._holders: dict[str, Specs] = defaultdict(int)
        for index, lines in enumerate(self._lines.values()):
            for line in lines:
                self._holders[line] |= 1 << index
        self._own = frozenset[str]()
        path = Path()
        with suppress(OSError, TypeError):  # a class may have no source
            path = Path(inspect.getfile(reference.model_class))
            self._own = _lines_of(path)
        self._ancestors = _ancestors(path)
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

    def descent(self, base: Spec) -> float:
        """From 0 to 1: the share of the reference's classes that its modular file derives from those of `base`."""
        return self._ancestors.get(model_type_to_module_name(base.model_type), 0.0)

    def is_kin(self, base: Spec) -> bool:
        """Whether the two have so much code in common that they are likely to have the same limits."""
        return self.descent(base) >= KIN_DESCENT or self.distance(base) <= KIN_DISTANCE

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


def class_likeness(source: str, spec: Spec) -> float:
    """From 0 to 1: the share of lines that a class has in common with the nearest class behind a spec."""
    return _class_likeness(source, _stock_file(model_type_to_module_name(spec.model_type)))


@cache
def _class_likeness(source: str, path: Path) -> float:
    own = _lines(source)
    return max((len(own & theirs) / len(own | theirs) for theirs in _classes_of(path) if theirs), default=0.0)


@cache
def _classes_of(path: Path) -> list[frozenset[str]]:
    with suppress(OSError):
        return [_lines(text) for text in re.split(r"(?m)^(?=class |def )", path.read_text(errors="replace"))]
    return []


def _ancestors(modeling_file: Path, generations: int = _MAX_GENERATIONS) -> dict[str, float]:
    """By folder in transformers: the share of the classes that come from it. A grandparent's counts half."""
    shares: dict[str, float] = defaultdict(float)
    with suppress(OSError, SyntaxError, ValueError):
        modular = modeling_file.with_name(modeling_file.name.replace("modeling_", "modular_"))
        code = ast.parse(modular.read_text(errors="replace"))
        folders = {
            alias.asname or alias.name: node.module.split(".")[-2]
            for node in code.body
            if isinstance(node, ast.ImportFrom) and re.search(r"\.(modeling|modular|configuration)_", node.module or "")
            for alias in node.names
            if node.module
        }
        classes = [node for node in code.body if isinstance(node, ast.ClassDef) and not _UNTELLING.search(node.name)]
        for base in (base for node in classes for base in node.bases):
            if isinstance(base, ast.Name) and base.id in folders:
                shares[folders[base.id]] += 1 / len(classes)
    if generations > 1:
        for parent, share in list(shares.items()):
            for other, theirs in _ancestors(_stock_file(parent), generations - 1).items():
                shares[other] += share * theirs / 2
    return shares


def _stock_file(folder: str) -> Path:
    return Path(transformers.__file__).parent / "models" / folder / f"modeling_{folder}.py"


def _stock_lines(model_type: str) -> frozenset[str]:
    with suppress(OSError):
        return _lines_of(_stock_file(model_type_to_module_name(model_type)))
    return frozenset()


@cache
def _lines_of(path: Path) -> frozenset[str]:
    return _lines(text_model_code(path.read_text(errors="replace")))


def _lines(code: str) -> frozenset[str]:
    """Without what differs between copies: prose, spacing and the names of classes."""
    code = _CLASS_NAME.sub("X", _PROSE.sub("", code))
    return frozenset("".join(line.split()) for line in code.splitlines() if not line.startswith(("from ", "import ")))
