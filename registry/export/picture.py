"""An architecture as an SVG picture: the pattern of its layers, and what each kind of layer does."""

import re
import textwrap
from collections import defaultdict
from html import escape
from string import ascii_uppercase

from specloom.blocks.core.norm import NormOverride
from specloom.blocks.stack.residual import RESIDUAL
from specloom.registry.costs import active_parameters
from specloom.registry.export.options import YES, Described, Options, ends, layers, numbers
from specloom.registry.factory import Blueprint

MARGIN = 20
CARD = 340  # the width of one kind of layer
GAP = 16
LINE = 15  # the height of a line of small text
LETTER = 6.4  # about the width of a letter of it
INK = "#22272e"
FAINT = "#59636e"
COLOURS = ("#cfe3fb", "#fbdcb9", "#cdeccd", "#ecd5f5", "#fbd0d4", "#c9eeee", "#f1ecb5", "#dcdcf7")
_NOT_XML = re.compile("[^\t\n\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


class _Canvas:
    def __init__(self) -> None:
        self.shapes: list[str] = []

    def text(self, x: float, y: float, words: str, size: int = 11, colour: str = INK, style: str = "") -> None:
        shown = escape(_NOT_XML.sub("?", words))
        self.shapes.append(f'<text x="{x:g}" y="{y:g}" font-size="{size}" fill="{colour}" {style}>{shown}</text>')

    def rectangle(self, x: float, y: float, width: float, height: float, fill: str, radius: int = 5) -> None:
        place = f'x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" rx="{radius}"'
        self.shapes.append(f'<rect {place} fill="{fill}" stroke="#b6bec8"/>')

    def line(self, *points: tuple[float, float]) -> None:
        joined = " ".join(f"{x:g},{y:g}" for x, y in points)
        self.shapes.append(f'<polyline points="{joined}" fill="none" stroke="{FAINT}" stroke-width="1.4"/>')

    def box(self, x: float, y: float, width: float, title: str, phrases: list[str], fill: str) -> float:
        """Returns where it ends."""
        room = int((width - 16) / LETTER)
        joined = ", ".join(phrase.replace(" ", "\xa0") for phrase in phrases)
        lines = textwrap.wrap(joined, room, break_on_hyphens=False)
        height = 26 + LINE * len(lines)
        self.rectangle(x, y, width, height, fill)
        self.text(x + 8, y + 17, textwrap.shorten(title, room - 6, placeholder="..."), 12, style='font-weight="bold"')
        for index, words in enumerate(lines, 1):
            self.text(x + 8, y + 17 + LINE * index, words.replace("\xa0", " "))
        return y + height


def picture(blueprint: Blueprint, note: str = "") -> str:
    """`note` says where the sizes come from, if not from a model."""
    outside = ends(blueprint)
    stack = layers(blueprint)
    kinds: dict[str, list[int]] = defaultdict(list)
    for index, layer in enumerate(stack):
        kinds[_kind(layer)].append(index)
    columns = min(max(len(kinds), 2), 3)
    width = columns * (CARD + GAP) - GAP
    canvas = _Canvas()
    canvas.text(MARGIN, 34, blueprint.model_type, 20, style='font-weight="bold"')
    canvas.text(MARGIN, 54, _headline(blueprint, outside), 12, FAINT)
    if note:
        canvas.text(MARGIN, 70, note, 11, FAINT)

    y = canvas.box(MARGIN, 82 if note else 68, width, "embedding", _end(outside, "embedding"), "#f3f5f7") + 10
    if blueprint.decoder.residual:
        title = f"residual rule: {outside[RESIDUAL].text}"
        y = canvas.box(MARGIN, y, width, title, _phrases([_within(outside, RESIDUAL)]), "#f3f5f7") + 10
    y = _pattern(canvas, y, width, list(kinds.values()), len(stack)) + 12
    cards = list(enumerate(kinds.values()))
    for first in range(0, len(cards), columns):
        row = cards[first : first + columns]
        own = (width - GAP * (len(row) - 1)) / len(row) if len(cards) == 1 else CARD
        places = ((MARGIN + column * (CARD + GAP), kind, indices) for column, (kind, indices) in enumerate(row))
        y = max(_card(canvas, x, y, own, kind, indices, stack, blueprint) for x, kind, indices in places) + 12
    if blueprint.decoder.final_norm:
        y = _norm(canvas, MARGIN, y, width, f"final {_norm_name(blueprint, blueprint.decoder.final_norm.options)}") + 8
    y = canvas.box(MARGIN, y, width, "head", _end(outside, "head"), "#f3f5f7") + MARGIN

    size = f'width="{width + 2 * MARGIN}" height="{y:g}" viewBox="0 0 {width + 2 * MARGIN} {y:g}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="Helvetica, Arial, sans-serif">'
    return "\n".join([opening, '<rect width="100%" height="100%" fill="white"/>', *canvas.shapes, "</svg>\n"])


def _kind(layer: list[Described]) -> str:
    """Layers are of one kind if they differ only in fractions, such as a scale that follows the depth."""
    words = []
    for sublayer in layer:
        options = sublayer.options | sublayer.around
        words += [sublayer.name, sublayer.block]
        words += [f"{name}={own.text}" for name, own in options.items() if not isinstance(own.value, float)]
    return " ".join(words)


def _headline(blueprint: Blueprint, outside: Options) -> str:
    total = blueprint.decoder.weights.num_parameters
    active = active_parameters(blueprint)
    parameters = f"{_count(total)} parameters" + (f", {_count(active)} active" if active < total else "")
    sizes = (f"{name} {outside[name].text}" for name in ("hidden size", "context"))
    return " · ".join([parameters, f"{outside['layers'].text} layers", *sizes])


def _count(exact: int) -> str:
    number = float(f"{exact:.3g}")
    scale, letter = next(
        pair for pair in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K"), (1, "")) if number >= pair[0]
    )
    return f"{number / scale:.3g}{letter}"


def _end(outside: Options, name: str) -> list[str]:
    return [f"{outside['vocabulary'].text} tokens", *_phrases([_within(outside, name)])]


def _within(options: Options, group: str) -> Options:
    return {name.removeprefix(f"{group}."): own for name, own in options.items() if name.startswith(f"{group}.")}


def _phrases(each: list[Options]) -> list[str]:
    """The options that are not at their defaults, in the layers of one kind."""
    phrases = []
    for name in each[0]:
        own = [options[name] for options in each if name in options]
        holds_more = any(other.startswith(f"{name}.") and not one.is_default for other, one in each[0].items())
        if all(option.is_default for option in own) or (holds_more and own[0].text == YES):
            continue
        short = name.replace("rope.settings.rope_", "rope.").replace("rope.settings.", "rope.")
        short = short.replace("max_position_embeddings", "context")
        texts = list(dict.fromkeys(option.text for option in own))
        phrases.append(short if texts == [YES] else f"{short} {' to '.join(dict.fromkeys([texts[0], texts[-1]]))}")
    return phrases


def _label(kind: int) -> str:
    return ascii_uppercase[kind % 26] + (str(kind // 26) if kind >= 26 else "")


def _pattern(canvas: _Canvas, y: float, width: float, kinds: list[list[int]], count: int) -> float:
    """A cell for each layer, in rows of at most 48."""
    per_row = -(-count // -(-count // 48))
    cell = min(width / per_row, 44)
    for kind, indices in enumerate(kinds):
        for index in indices:
            row, column = divmod(index, per_row)
            x = MARGIN + column * cell
            canvas.rectangle(x, y + 28 * row, cell - 2, 24, COLOURS[kind % len(COLOURS)], 3)
            canvas.text(x + cell / 2 - 1, y + 28 * row + 16, _label(kind), style='text-anchor="middle"')
    return y + 28 * -(-count // per_row) - 4


def _card(
    canvas: _Canvas,
    x: float,
    top: float,
    width: float,
    kind: int,
    indices: list[int],
    stack: list[list[Described]],
    blueprint: Blueprint,
) -> float:
    """The residual streams run down the left. Each sublayer branches off them, and is added back."""
    colour = COLOURS[kind % len(COLOURS)]
    rule = blueprint.decoder.residual
    streams = [x + 22 + 6 * stream for stream in range(rule.options.streams if rule else 1)]
    left = streams[-1] + 24
    room = x + width - 12 - left
    middle = left + room / 2
    inner = _Canvas()
    wires = _Canvas()
    y = top + 44
    described = list(zip(*(stack[index] for index in indices), strict=True))
    for position, same in enumerate(described):
        own = same[0]
        norms = own.placement.norm
        start = y
        if own.placement.parallel and position:
            inner.text(left, y + 6, "beside it, on the same input:", colour=FAINT)
            start = y = y + 14
        elif not own.placement.input:
            wires.line((streams[0], y), (middle, y))
        y += 10
        if norms.before:
            y = _norm(inner, left, y, room, _norm_name(blueprint, norms.before)) + 8
        phrases = _phrases([each.options for each in same]) + _phrases([_placement(each) for each in same])
        y = inner.box(left, y, room, f"{own.name}: {own.block}", phrases, colour) + 8
        for norm in filter(None, (norms.after, norms.joint)):
            y = _norm(inner, left, y, room, _norm_name(blueprint, norm)) + 8
        y += 4
        wires.line((middle, start), (middle, y), *([] if own.placement.output else [(streams[0], y)]))
        if not own.placement.output:
            inner.rectangle(streams[0] - 8, y - 8, streams[-1] - streams[0] + 16, 16, "white", 8)
            inner.text((streams[0] + streams[-1]) / 2, y + 4.5, "+", 14, style='text-anchor="middle"')
        y += 20
        if norms.after_sum:
            y = _norm(inner, x + 10, y - 6, width - 22, _norm_name(blueprint, norms.after_sum)) + 14
    canvas.rectangle(x, top, width, y - top, "white", 8)
    canvas.rectangle(x + 10, top + 8, 24, 20, colour, 3)
    canvas.text(x + 22, top + 22, _label(kind), 12, style='text-anchor="middle" font-weight="bold"')
    count = f"{len(indices)} layers:" if len(indices) > 1 else "layer"
    canvas.text(x + 42, top + 22, f"{count} {numbers(indices)}", 12)
    for stream in streams:
        canvas.line((stream, top + 34), (stream, y))
    canvas.shapes += wires.shapes + inner.shapes
    return y


def _placement(own: Described) -> Options:
    return {name: option for name, option in own.around.items() if not name.startswith(("norm", "parallel"))}


def _norm(canvas: _Canvas, x: float, y: float, width: float, name: str) -> float:
    canvas.rectangle(x, y, width, 18, "#f3f5f7", 9)
    canvas.text(x + width / 2, y + 13, name, style='text-anchor="middle"')
    return y + 18


def _norm_name(blueprint: Blueprint, override: NormOverride) -> str:
    options = blueprint.builder.default_norm.with_override(override)
    traits = ", no gain" if not options.weight else ", gain 1 + w" if options.zero_centered else ""
    return options.block + traits
