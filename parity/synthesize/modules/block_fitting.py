"""Setting a block's options so that it declares the tensors of one module.

Only the block is built, which costs far less than scoring a candidate. Whether the numbers agree is found later.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from specloom.blocks.catalog import find_block
from specloom.blocks.core.builder import Builder
from specloom.blocks.core.parameters import Place
from specloom.messages import models_in
from specloom.parity.synthesize.modules.guesses import Guess, Guesser, model_of
from specloom.parity.synthesize.modules.shapes import mismatch
from specloom.parity.synthesize.stored_modules import StoredModule
from specloom.parity.synthesize.values import samples, single_changes
from specloom.parity.synthesize.wording import likeness
from specloom.registry.language.editing import at

INVALID = 1e3  # the cost of options that the block refuses
MAX_KEYS = 12  # that are tried for one size
MAX_PRODUCTS = 8
NO_LIKENESS = 0.3

OptionPath = tuple[str, ...]


@dataclass(frozen=True)
class Fitted:
    block: str
    options: Guess
    cost: float
    strangeness: float = 0.0  # how unlike the module's names its roles are, which tells apart two of one shape


@dataclass
class BlockFitter:
    module: StoredModule
    guesser: Guesser
    builder: Builder  # of any model of this config, for its hidden size and its default norm

    def start(self, block: str, given: Guess, eager: bool = False) -> Fitted:
        return self._tried(block, self.guesser.completed(_options_type(block), given, eager=eager))

    def improved(self, fitted: Fitted, within: OptionPath = ()) -> Fitted:
        """The best that changing one option at a time leads to. Only the options `within` a group are changed."""
        while fitted.cost:
            best = min(self._neighbours(fitted, within), key=lambda each: (each.cost, each.strangeness), default=fitted)
            if best.cost >= fitted.cost:
                break
            fitted = best
        return fitted

    def _neighbours(self, fitted: Fitted, within: OptionPath) -> Iterator[Fitted]:
        sizes = []
        for path, field in _options(_options_type(fitted.block), fitted.options, ()):
            if path[: len(within)] != within or path == within:
                continue
            kinds = {type(sample) for sample in samples(field)}
            value = at(fitted.options.value, path, field.default)
            if models_in(field.annotation):
                yield from self._with_other_part(fitted, path, field, value)
            elif int in kinds and self._sets_a_shape(fitted, path, value):
                sizes += [path] if at(fitted.options.node, path) else []
                yield from (self._with(fitted, path, guess) for guess in self._sizes(".".join(path), field))
            elif kinds <= {bool, str}:
                others = (sample for sample in samples(field) if sample != value)
                yield from (self._with(fitted, path, self._choice(path, field, sample)) for sample in others)
        for first, second in combinations(sizes, 2):
            a, b = (Guess(*(at(side, path) for side in fitted.options)) for path in (first, second))
            yield self._tried(fitted.block, _set(_set(fitted.options, first, b), second, a))

    def _with_other_part(self, fitted: Fitted, path: OptionPath, field: FieldInfo, value: Any) -> Iterator[Fitted]:
        if value and not field.is_required():
            yield self._with(fitted, path, Guess(None, None))
        if not value or isinstance(value, BaseModel) or len(models_in(field.annotation)) > 1:
            for guess in self.guesser.parts(".".join(path), field):
                added = self._with(fitted, path, _like_its_block(guess, field, fitted.options))
                # A part with tensors of its own may help only once its sizes are right.
                yield added if added.cost == fitted.cost else self.improved(added, path)
        if not isinstance(value, dict):  # the options of a group that is written out are reached one by one
            yield from (self._with(fitted, path, Guess(each, each)) for each in single_changes(field))

    def _sets_a_shape(self, fitted: Fitted, path: OptionPath, value: Any) -> bool:
        if fitted.cost >= INVALID:
            return True
        doubled = 2 * (value or 1)
        changed = _set(fitted.options, path, Guess(doubled, doubled))
        return self._parameters(fitted.block, changed) != self._parameters(fitted.block, fitted.options)

    def _sizes(self, option: str, field: FieldInfo) -> Iterator[Guess]:
        """Keys, and then the products and quotients of keys that are the length of some axis of the module."""
        guesser = self.guesser
        keys = guesser.keys_for(option, field)
        keys = [key for key in keys if type(guesser.values[key]) is int]
        related = [key for key in keys if guesser.affinity(option, key) > NO_LIKENESS or key in guesser.nearby]
        yield from map(guesser.reading, related[:MAX_KEYS])
        yield from (guesser.reading(key) for key in keys if key not in related and guesser.values[key] in self._lengths)
        yield from self._products[:MAX_PRODUCTS]
        if not field.is_required():
            yield Guess(field.default, field.default)

    @cached_property
    def _lengths(self) -> set[int]:
        return {size for shape in self.module.shapes.values() for size in shape}

    @cached_property
    def _products(self) -> list[Guess]:
        values = self.guesser.values
        keys = [key for key, value in values.items() if type(value) is int and value > 1]
        keys.sort(key=lambda key: key not in self.guesser.nearby)
        found = [Guess(f"${a} * ${b}", values[a] * values[b]) for a, b in combinations(keys, 2)]
        found += [Guess(f"{times} * ${key}", times * values[key]) for times in (2, 4) for key in keys]
        unexplained = self._lengths - {values[key] for key in keys}
        first = {guess.value: guess for guess in reversed(found) if guess.value in unexplained}
        hidden = self.builder.hidden.size
        counts = [key for key in keys if "heads" in key and not hidden % values[key]]
        return [*first.values(), *(Guess(f"$hidden_size // ${key}", hidden // values[key]) for key in counts)]

    def _choice(self, path: OptionPath, field: FieldInfo, value: Any) -> Guess:
        """A flag or a word. It is read from a key that has this value and much the same name, if there is one."""
        option = ".".join(path)
        keys = (key for key in self.guesser.keys_for(option, field) if self.guesser.affinity(option, key) > 1)
        key = next((key for key in keys if self.guesser.values[key] == value), None)
        return self.guesser.reading(key) if key else Guess(value, value)

    def _with(self, fitted: Fitted, path: OptionPath, guess: Guess) -> Fitted:
        return self._tried(fitted.block, _set(fitted.options, path, guess))

    def _tried(self, block: str, options: Guess) -> Fitted:
        builder = self._built(block, options)
        if builder is None:
            return Fitted(block, options, INVALID)
        parameters = builder.weights.parameters
        strangeness = sum(self._strangeness(role) for role in {parameter.role for parameter in parameters})
        return Fitted(block, options, mismatch(parameters, self.module.shapes), round(strangeness, 3))

    def _strangeness(self, role: str) -> float:
        return 1 - max(likeness(role, name) for name in self.module.shapes)

    def _parameters(self, block: str, options: Guess) -> list[int] | None:
        builder = self._built(block, options)
        return [parameter.numel for parameter in builder.weights.parameters] if builder else None

    def _built(self, block: str, options: Guess) -> Builder | None:
        found: Any = find_block(block)
        builder = replace(self.builder.for_new_stack(), place=Place(0, ("module",), block))
        try:
            found(found.options_type.model_validate(options.value), builder)
        except Exception:  # the options are guesses
            return None
        return builder


def _like_its_block(part: Guess, field: FieldInfo, block: Guess) -> Guess:
    """A new part, with each group turned on that its block has under the same name, such as `rope`."""
    if not isinstance(part.node, dict):
        return part
    for name, inner in model_of(field, part.value).model_fields.items():
        if name not in part.node and isinstance(block.node.get(name), dict) and True in samples(inner):
            part = _set(part, (name,), Guess(True, True))
    return part


def _options_type(block: str) -> type[BaseModel]:
    found = find_block(block)
    assert found
    return found.options_type


def _options(model: type[BaseModel], given: Guess, path: OptionPath) -> Iterator[tuple[OptionPath, FieldInfo]]:
    """Every option of a block, with those of the groups that are written out."""
    for name, field in model.model_fields.items():
        inner = Guess(given.node.get(name), given.value.get(name))
        yield (*path, name), field
        if models_in(field.annotation) and isinstance(inner.node, dict) and "match" not in inner.node:
            yield from _options(model_of(field, inner.value), inner, (*path, name))


def _set(options: Guess, path: OptionPath, guess: Guess) -> Guess:
    if not path:
        return guess
    name = path[0]
    inner = _set(Guess(options.node.get(name), options.value.get(name)), path[1:], guess)
    return Guess({**options.node, name: inner.node}, {**options.value, name: inner.value})
