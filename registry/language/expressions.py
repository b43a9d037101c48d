"""The expressions of a spec: any text with a `$` in it.

`$name` reads a key, and a bare word is itself. The text is parsed into a tree of whitelisted
nodes, which this module walks; nothing is ever compiled or executed.
"""

import ast
import math
import operator
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from statistics import NormalDist
from typing import Any, TypeGuard

from specloom.errors import did_you_mean
from specloom.registry.language.tree import REMOVE

MAX_LENGTH = 400
_MAX_REPEATS = 4096
_KEY = "_key_"  # stands for $ while Python's parser reads the text

_WORDS = {"true": True, "false": False, "null": None}
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}


def _rope_divisors(settings: Any, width: int) -> list[float]:
    from specloom.registry.language.rope_divisors import rope_divisors  # finding a spec must not import torch

    return rope_divisors(settings, width)


def _repeat(value: Any, count: int) -> list[Any]:
    if not isinstance(value, int | float) or count > _MAX_REPEATS:
        raise ValueError(f"only a number can be repeated, up to {_MAX_REPEATS:,} times")
    return [value] * count


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "at": lambda value, index: _item(value, index) if isinstance(value, list) else value,
    "ceil": math.ceil,
    "float": float,
    "index": lambda items, item: list(items).index(item),
    "int": int,
    "is_number": lambda value: isinstance(value, int | float) and not isinstance(value, bool),
    "len": len,
    "log": math.log,
    "max": max,
    "min": min,
    "normal_cdf": NormalDist().cdf,
    "normal_quantile": lambda share: NormalDist().inv_cdf(share) if share else -math.inf,
    "positions": lambda items, item: [place for place, other in enumerate(items) if other == item],
    "repeat": _repeat,
    "rope_divisors": _rope_divisors,
    "sqrt": math.sqrt,
}
_NODES = (
    *(ast.Constant, ast.Name, ast.Attribute, ast.Subscript, ast.List, ast.Call, ast.IfExp, ast.Load),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.And, ast.Or, ast.Not, ast.USub),
    *_ARITHMETIC,
    *_COMPARISONS,
)


class ExpressionError(Exception):
    pass


def is_expression(value: Any) -> TypeGuard[str]:
    return isinstance(value, str) and "$" in value and value != REMOVE


@lru_cache(4096)
def parse(text: str, check_words: bool = True) -> ast.expr:
    if len(text) > MAX_LENGTH:
        raise ExpressionError(f"it is longer than the limit of {MAX_LENGTH} characters")
    try:
        tree = ast.parse(re.sub(r"\$(?=[A-Za-z_])", _KEY, " ".join(text.split())), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ExpressionError("it is not a valid expression") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            name = node.func.id if isinstance(node.func, ast.Name) else unparse(node.func)
            if name not in FUNCTIONS:
                raise ExpressionError(f"there is no function {name}.{did_you_mean(name, FUNCTIONS)}".rstrip("."))
        elif isinstance(node, ast.BinOp):
            for side in (node.left, node.right):
                if check_words and isinstance(side, ast.Name) and key_of(side) is None:
                    raise ExpressionError(plain_word_advice(side.id))
        elif isinstance(node, ast.Attribute) and key_of(node) is None:
            raise ExpressionError("a dot may only follow a $key")
        elif isinstance(node, ast.Constant) and not isinstance(node.value, int | float | str | None):
            raise ExpressionError(f"{node.value!r} is not allowed in an expression")
        elif not isinstance(node, _NODES):
            raise ExpressionError(f"{type(node).__name__} is not allowed in an expression")
    if check_words:
        for test in tests_in(tree):
            for node in results(test):
                if word := bare_word(node):
                    raise ExpressionError(plain_word_advice(word))
    return tree


def unparse(node: ast.expr) -> str:
    return ast.unparse(node).replace(_KEY, "$")


def plain_word_advice(word: str) -> str:
    return f"{word} is a plain word. To read a key, write ${word}"


def bare_word(node: ast.AST) -> str | None:
    """The node's text if it is a bare word: a name that is not a `$key`, true, false or null."""
    if isinstance(node, ast.Name) and node.id not in _WORDS and key_of(node) is None:
        return node.id
    return None


def tests_in(tree: ast.expr) -> Iterator[ast.expr]:
    """The nodes that are tested, ordered, measured or looked into. A bare word there is a forgotten `$`."""
    for node in ast.walk(tree):
        match node:
            case ast.IfExp(test) | ast.UnaryOp(_, test) | ast.Subscript(test):
                yield test
            case ast.BoolOp(_, operands):
                yield from operands[:-1]
            case ast.Compare(_, [ast.In() | ast.NotIn()], [items]):
                yield items
            case ast.Compare(left, [ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE(), *_], others):
                yield from (left, *others)
            case ast.Call(_, arguments):
                yield from arguments


def results(node: ast.expr) -> Iterator[ast.expr]:
    """The nodes whose value may become that of `node` unchanged."""
    if isinstance(node, ast.IfExp):
        yield from results(node.body)
        yield from results(node.orelse)
    elif isinstance(node, ast.BoolOp):
        for operand in node.values:
            yield from results(operand)
    else:
        yield node


def key_of(node: ast.AST) -> str | None:
    """The key that a node reads, if it is a plain `$key` or `$key.inner`."""
    if isinstance(node, ast.Attribute):
        outer = key_of(node.value)
        return outer and f"{outer}.{node.attr}"
    if isinstance(node, ast.Name) and node.id.startswith(_KEY):
        return node.id.removeprefix(_KEY)
    return None


def keys_in(node: ast.AST) -> list[str]:
    if key := key_of(node):
        return [key]
    return [key for child in ast.iter_child_nodes(node) for key in keys_in(child)]


def evaluate(expression: str | ast.expr, read: Callable[[str], Any]) -> Any:
    try:
        return _value(parse(expression) if isinstance(expression, str) else expression, read)
    except ZeroDivisionError:
        raise ExpressionError("it divides by zero") from None
    except (TypeError, ValueError, LookupError, OverflowError) as error:
        raise ExpressionError(str(error)) from None


def _value(node: ast.expr, read: Callable[[str], Any]) -> Any:
    if key := key_of(node):
        return read(key)
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(word):
            return _WORDS.get(word, word)
        case ast.List(items):
            return [_value(item, read) for item in items]
        case ast.Subscript(whole, index):
            return _item(_value(whole, read), _value(index, read))
        case ast.Call(ast.Name(name), arguments):
            return FUNCTIONS[name](*(_value(argument, read) for argument in arguments))
        case ast.IfExp(test, body, otherwise):
            return _value(body if _value(test, read) else otherwise, read)
        case ast.UnaryOp(ast.Not(), operand):
            return not _value(operand, read)
        case ast.UnaryOp(_, operand):
            return -_number(_value(operand, read))
        case ast.BinOp(left, op, right):
            return _number(_ARITHMETIC[type(op)](_number(_value(left, read)), _number(_value(right, read))))
        case ast.BoolOp(op, operands):
            for operand in operands:
                result = _value(operand, read)
                if bool(result) == isinstance(op, ast.Or):
                    break
            return result
        case ast.Compare(left, tests, others):
            values = [_value(side, read) for side in (left, *others)]
            return all(_COMPARISONS[type(test)](*values[i : i + 2]) for i, test in enumerate(tests))
    raise AssertionError(node)


def _item(whole: Any, index: Any) -> Any:
    if isinstance(whole, dict):
        return whole.get(index)
    if isinstance(whole, list | str) and isinstance(index, int) and -len(whole) <= index < len(whole):
        return whole[index]
    raise ExpressionError(f"there is no entry {index!r}")


def _number(value: Any) -> int | float:
    if not isinstance(value, int | float):
        raise ExpressionError(f"{'null' if value is None else repr(value)} is not a number")
    if isinstance(value, int) and abs(value) >= 2**63:
        raise ExpressionError("a number in it is too large")
    return value
