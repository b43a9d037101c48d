"""YAML text to a tree. It builds plain data only, within fixed limits."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from specloom.errors import SpecError
from specloom.registry.language.tree import Map, Where, plain
from specloom.weights.text_files import read_text

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_NODES = 20_000  # with every alias written out

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_WORDS = {"": None, "~": None, "null": None, ".inf": float("inf"), "-.inf": float("-inf")}
_WORDS |= dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
_INTEGER = re.compile(r"[-+]?\d+(_\d+)*")
_REAL = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?")  # 1e-6 too, unlike YAML 1.1


def scalar(text: str) -> Any:
    """What an unquoted word means."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if len(text) > 100:
        return text
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _REAL.fullmatch(text) else text


def read_document(path: Path) -> Map:
    return parse_document(read_spec_text(path), path)


def read_spec_text(path: Path) -> str:
    """No-break spaces, which come with text pasted from a web page, become spaces."""
    return read_text(path, MAX_BYTES, SpecError).replace("\xa0", " ")


def parse_document(text: str, path: Path) -> Map:
    try:
        documents = _TreeReader(path, yaml.parse(text, _LOADER)).documents()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        source = "".join(text.split("\n")[line - 1 : line])
        in_flow = "flow" in (error.context or "") and "depth" not in (error.problem or "")
        if "\t" in source:
            hint = " Indent with spaces, not tabs."
        elif in_flow:
            hint = " Within {...} or [...], put quotes around a value that has brackets or commas."
        else:
            hint = ""
        raise SpecError(f"{Where(path, line)}: this is not valid YAML: {error.problem}.{hint}") from None
    except yaml.YAMLError as error:
        raise SpecError(f"{path}: this is not valid YAML: {' '.join(str(error).split())}") from None
    if len(documents) != 1 or not isinstance(documents[0], Map) or not documents[0]:
        raise SpecError(f"{Where(path, 1)}: a spec is one map of keys, starting with `spec_version: 1`.")
    return documents[0]


class _TreeReader:
    """Turns the YAML parser's events into a tree, and enforces MAX_NODES and MAX_DEPTH on the way."""

    def __init__(self, path: Path, events: Iterator[yaml.Event]) -> None:
        self.path = path
        self.events = events
        self.anchors: dict[str, tuple[Any, int, int]] = {}  # each with its size and height
        self.nodes = 0
        self.deepest = 0

    def documents(self) -> list[Any]:
        found = (self.node(event, 0) for event in self.events if isinstance(event, yaml.NodeEvent))
        return [document for document in found if document is not None]

    def node(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self.error(event, f"the alias *{event.anchor} has no finished anchor before it")
            value, size, height = self.anchors[event.anchor]
            self.grow(event, size, depth + height)
            return value
        if event.tag not in (None, "!"):
            raise self.error(event, f"a spec is plain data, and takes no tags such as {event.tag}")
        before = self.nodes
        outer = self.deepest
        self.deepest = 0
        self.grow(event, 1, depth)
        if isinstance(event, yaml.ScalarEvent):
            value = event.value if event.style else scalar(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self.node(item, depth + 1) for item in self.members()]
        else:
            value = self.mapping(depth + 1)
        if event.anchor:
            self.anchors[event.anchor] = value, self.nodes - before, self.deepest - depth
        self.deepest = max(self.deepest, outer)
        return value

    def mapping(self, depth: int) -> Map:
        own = Map()
        merged = Map()
        for key in self.members():
            if not isinstance(key, yaml.ScalarEvent):
                raise self.error(key, "a key must be a plain word. Put quotes around a name that starts with {")
            if key.value in own:
                raise self.error(key, f'"{key.value}" is given twice, first on line {own.where[key.value].line}')
            value = self.node(next(self.events), depth)
            if key.value != "<<" or key.style:
                own.put(key.value, value, self.where(key))
                continue
            for source in reversed(value) if isinstance(value, list) else [value]:
                if not isinstance(source, Map):
                    raise self.error(key, "<< takes a map, or a list of maps")
                merged.update(source)
                merged.where.update(source.where)
        merged.update(own)
        merged.where.update(own.where)
        return merged

    def members(self) -> Iterator[yaml.Event]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield event

    def grow(self, event: yaml.Event, size: int, depth: int) -> None:
        self.nodes += size
        self.deepest = max(self.deepest, depth)
        if self.nodes > MAX_NODES:
            raise self.error(event, f"with its aliases written out, the spec passes the limit of {MAX_NODES:,} values")
        if depth > MAX_DEPTH:
            raise self.error(event, f"the spec is nested deeper than the limit of {MAX_DEPTH}")

    def where(self, event: yaml.Event) -> Where:
        return Where(self.path, event.start_mark.line + 1 if event.start_mark else 1)

    def error(self, event: yaml.Event, message: str) -> SpecError:
        return SpecError(f"{self.where(event)}: {message}.")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if scalar(data) == data else '"')


_Dumper.add_representer(str, _Dumper.represent_str)


def to_yaml(tree: dict[str, Any]) -> str:
    """Text that `read_document` reads back as `tree`, with a blank line before each long section."""
    text = ""
    for key, value in plain(tree).items():
        style = None if isinstance(value, dict | list) else False
        part = yaml.dump({key: value}, Dumper=_Dumper, sort_keys=False, default_flow_style=style, width=110)
        if text and isinstance(value, dict):
            text += "\n"
        text += part
    return text
