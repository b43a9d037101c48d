"""Jinja as chat templates expect it, with every loop, call and operation metered.

transformers' own environment keeps a template from reaching Python, but not from running for ever or filling memory.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from datetime import datetime
from functools import lru_cache, wraps
from types import GeneratorType
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.compiler import CodeGenerator
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from specloom.engine.chat import costs
from specloom.engine.chat.metering import MAX_CALL_DEPTH, Meter, check_number, refuse

MAX_SOURCE = 2**18  # characters
MAX_NODES = 40_000
MAX_DEPTHS = 400_000
MAX_BRANCHES_BY_NAMES = 2_000_000  # Jinja goes through all variables at each `if`
MAX_CODE = 2**21  # characters of Python

# Unset while a template compiles, which stops Jinja from working out constant expressions there, uncounted.
_meter: ContextVar[Meter] = ContextVar("meter")
_STRFTIME_GROWTH = 256  # the most characters that Python makes of each character of a format
_MAKERS = (nodes.Compare, nodes.Concat, nodes.Dict, nodes.List, nodes.Tuple)


def run(template: jinja2.Template, variables: dict[str, Any], meter: Meter) -> str:
    meter.begin(variables)
    previous = _meter.set(meter)
    try:
        return template.render(variables)
    finally:
        _meter.reset(previous)
        meter.end()


@lru_cache(maxsize=32)
def compiled(source: str) -> jinja2.Template:
    if len(source) > MAX_SOURCE:
        refuse(f"has {len(source):,} characters, past the limit of {MAX_SOURCE:,}")
    sandbox = _Sandbox()
    tree = sandbox.parse(source)
    _check_size(tree)
    return sandbox.from_string(_Metering().visit(tree).set_environment(sandbox))


def _check_size(tree: nodes.Template) -> None:
    """Compiling cannot be interrupted, and its time grows with each of these."""
    parts: list[nodes.Node] = []
    depths = 0
    level: list[nodes.Node] = [tree]
    depth = 0
    while level:
        parts += level
        depths += depth * len(level)
        level = [child for part in level for child in part.iter_child_nodes()]
        depth += 1
    names = {part.name for part in parts if isinstance(part, nodes.Name | nodes.NSRef | nodes.Macro)}
    branches = sum(isinstance(part, nodes.If) for part in parts)
    for what, size, limit in (
        ("its statements and expressions number", len(parts), MAX_NODES),
        ("the depths of its statements and expressions add up to", depths, MAX_DEPTHS),
        ("its branches times its variables come to", branches * len(names), MAX_BRANCHES_BY_NAMES),
    ):
        if size > limit:
            refuse(f"is too large: {what} {size:,}, past the limit of {limit:,}")


class _Compiler(CodeGenerator):
    def write(self, x: str) -> None:
        super().write(x)
        if self.stream.tell() > MAX_CODE:
            refuse(f"compiles to code past the limit of {MAX_CODE:,} characters")


class _Metering(NodeTransformer):
    """Puts a filter around what Jinja would compile to plain Python, where the sandbox has no say."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through("loop over", node.iter)
            if node.recursive:  # `loop(items)` does not pass through that filter
                node.test = _through("made by", node.test or nodes.Const(True))
        elif isinstance(node, nodes.Output):
            node.nodes = [_through("written by", child) for child in node.nodes]
        elif isinstance(node, nodes.FilterBlock):
            node.filter = _through("written by", node.filter)
        elif isinstance(node, nodes.Concat):
            return nodes.Filter(nodes.List(node.nodes), "joined by", [], [], None, None, lineno=node.lineno)
        elif _makes_a_value(node):
            return _through("made by", node)
        return node


def _makes_a_value(node: nodes.Node) -> bool:
    if isinstance(node, nodes.Getitem):
        return isinstance(node.arg, nodes.Slice)
    return isinstance(node, _MAKERS) and getattr(node, "ctx", "load") == "load"


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only prints its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        """Without its values, which can change after the size of what holds it has been checked."""
        return "<Namespace>"

    def __getattribute__(self, name: str) -> Any:
        """Python code would call a stored `__html__`, for example, without asking the sandbox."""
        if name.startswith("__") and name != "__class__":
            raise AttributeError(name)
        return super().__getattribute__(name)


class _Dict:
    """In place of the class, through which `dict.update(message, ...)` could change what has been measured."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *arguments: Any, **named: Any) -> dict[Any, Any]:
        return dict(*arguments, **named)


class _Sandbox(ImmutableSandboxedEnvironment):
    code_generator_class = _Compiler
    intercepted_binops = frozenset(ImmutableSandboxedEnvironment.default_binop_table)

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[_Generation, loopcontrols])
        del self.globals["lipsum"]
        self.globals |= {"dict": _Dict(), "namespace": _Namespace, "raise_exception": _raise, "strftime_now": _now}
        filters: dict[str, Any] = self.filters | {"tojson": _to_json}
        self.filters = {name: _metered(name, each, costs.FILTERS.get(name)) for name, each in filters.items()}
        tests: dict[str, Any] = self.tests
        self.tests = {name: _metered(name, each, costs.TESTS.get(name)) for name, each in tests.items()}
        # With a space in its name, a template cannot spell one.
        self.filters["made by"] = lambda value: _meter.get().check_result(value)
        self.filters["written by"] = lambda value: _meter.get().check_output(value)
        self.filters["joined by"] = _concatenated
        self.filters["loop over"] = _looped

    def getitem(self, obj: Any, argument: Any) -> Any:
        _meter.get().check_time()  # filters call it for each part of an attribute's path
        return super().getitem(obj, argument)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        meter = _meter.get()
        if estimate := costs.OPERATORS.get(operator):
            meter.check_size(estimate(meter, left, right))
        return meter.check_result(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *arguments: Any, **named: Any) -> Any:
        meter = _meter.get()
        for argument in arguments:
            check_number(argument)
        owner = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        if isinstance(owner, str | bytes | int) and (estimate := costs.METHODS.get(function.__name__)):
            if function.__name__ == "join":
                arguments = tuple(map(list, arguments))
            own = {name: value for name, value in named.items() if name not in ("_loop_vars", "_block_vars")}
            meter.check_size(estimate(meter, owner, *arguments, **own))
        if meter.depth >= MAX_CALL_DEPTH:
            refuse(f"nests calls past its limit of {MAX_CALL_DEPTH}")
        meter.depth += 1
        try:
            return meter.check_result(super().call(context, function, *arguments, **named))
        finally:
            meter.depth -= 1


def _metered(name: str, function: Callable[..., Any], estimate: costs.Estimate | None) -> Callable[..., Any]:
    """A filter or a test, wrapped so that its cost is estimated before it runs and its result checked after."""
    first = int(hasattr(function, "jinja_pass_arg"))  # Jinja gives some its context before their value

    @wraps(function)
    def metered(*arguments: Any, **named: Any) -> Any:
        meter = _meter.get()
        if name in ("join", "sum"):  # the estimate would use up a lazy value
            arguments = (*arguments[:first], list(arguments[first]), *arguments[first + 1 :])
        if estimate:
            meter.check_size(estimate(meter, *arguments[first:], **named))
        result = function(*arguments, **named)
        return meter.check_items(result) if isinstance(result, GeneratorType) else meter.check_result(result)

    return metered


def _concatenated(parts: list[Any]) -> str:
    meter = _meter.get()
    meter.check_size(sum(map(meter.size, parts)))
    return meter.check_result("".join(map(str, parts)))


def _looped(items: Iterable[Any]) -> Iterator[Any]:
    meter = _meter.get()
    for item in items:
        meter.check_time()
        yield item


def _to_json(
    x: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """With the arguments of transformers' filter. Jinja's own would escape HTML."""
    return json.dumps(x, sort_keys=sort_keys, indent=indent, separators=separators, ensure_ascii=ensure_ascii)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _now(format: str) -> str:
    _meter.get().check_size(_STRFTIME_GROWTH * len(format))
    return datetime.now().strftime(format)
