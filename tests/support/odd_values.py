"""Values of every type, to put where they do not belong. No text among them leads out of the current folder."""

import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import os
import types
from pathlib import Path, PureWindowsPath

import numpy as np
import torch
from hypothesis import strategies as st


class Hostile:
    """Whatever is asked of it fails."""

    def _fail(self, *_):
        raise ZeroDivisionError

    __repr__ = __str__ = __bool__ = __eq__ = __len__ = __iter__ = __index__ = __float__ = __getattr__ = _fail
    __hash__ = object.__hash__


class Place(os.PathLike):
    def __init__(self, path):
        self.path = path

    def __fspath__(self):
        return self.path


class Configured(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config


class Word(enum.StrEnum):
    AUTO = "auto"


def _holding_itself(container):
    container.insert(0, container) if isinstance(container, list) else container.update(role="user", content=container)
    return container


def _nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def catalogue():
    """By label, since some cannot be printed. They are made anew, since some are used up."""
    return {
        "none": None,
        "true": True,
        "zero": 0,
        "negative": -2,
        "2**31": 2**31,
        "2**64": 2**64,
        "too long to print": 10**5000,
        "fraction of one": 0.5,
        "vast float": 1e308,
        "nan": float("nan"),
        "infinity": float("inf"),
        "complex": 1j,
        "decimal": decimal.Decimal("sNaN"),
        "fraction": fractions.Fraction(1, 3),
        "empty text": "",
        "word": "unheard",
        "yaml": "absent.yaml",
        "gguf": "absent.gguf",
        "safetensors": "absent.safetensors",
        "long text": "x" * 5000,
        "long file name": "x" * 300 + ".yaml",
        "nul": "a\0b.yaml",
        "surrogate": "\ud800",
        "enum": Word.AUTO,
        "bytes": b"\xff",
        "bytearray": bytearray(b"a"),
        "path": Path("absent"),
        "path with nul": Path("a\0"),
        "folder": Path(),
        "windows path": PureWindowsPath("C:absent"),
        "path of bytes": Place(b"absent"),
        "path of nothing": Place(None),
        "empty list": [],
        "list of none": [None],
        "numbers": [1, 2],
        "vast numbers": [[2**64], [10**5000]],
        "ragged": [[1], [1, 2]],
        "mixed": [1, "a", {}],
        "tuple": ((1,),),
        "set": {1},
        "vast range": range(10**5),
        "iterator": iter([object()]),
        "deque": collections.deque([1.5]),
        "deep": _nested(5000),
        "list in itself": _holding_itself([]),
        "empty dict": {},
        "dict": {"unheard": object()},
        "odd keys": {(1, 2): 3, None: 4},
        "dict in itself": _holding_itself({}),
        "messages in themselves": [_holding_itself({})],
        "odd message": [{"role": "user", "content": object(), 1: 2}],
        "odd size": {"model_type": "llama", "hidden_size": np.ones(2)},
        "odd type": {"type": Hostile(), "model_type": Hostile()},
        "proxy": types.MappingProxyType({"a": 1}),
        "numpy integer": np.int64(1),
        "numpy float": np.float32(0.5),
        "numpy bool": np.True_,
        "array": np.arange(1, 4),
        "array of objects": np.array([[None]]),
        "array of text": np.array(["auto", "cpu"]),
        "unsigned array": np.ones((1, 2), np.uint64),
        "scalar tensor": torch.tensor(1),
        "tensor": torch.ones(2, 2),
        "list of tensors": [torch.ones(2)],
        "meta tensor": torch.ones(1, 2, dtype=torch.long, device="meta"),
        "sparse tensor": torch.ones(1, 2, dtype=torch.long).to_sparse(),
        "state dict": {"weight": torch.ones(1)},
        "dtype": torch.int8,
        "device": torch.device("xpu"),
        "module": torch.nn.Identity(),
        "module with no weights": Configured({"model_type": "llama"}),
        "class": dict,
        "function": len,
        "python module": os,
        "date": datetime.date.min,
        "ellipsis": ...,
        "object": object(),
        "hostile": Hostile(),
        "list of hostile": [Hostile()],
    }


@dataclasses.dataclass(frozen=True)
class Odd:
    """Stands for a value of the catalogue while hypothesis draws, compares and prints."""

    label: str


def realized(drawn):
    if isinstance(drawn, dict):
        return {key: realized(value) for key, value in drawn.items()}
    if isinstance(drawn, list | tuple):
        return type(drawn)(map(realized, drawn))
    return catalogue()[drawn.label] if isinstance(drawn, Odd) else drawn


# Keys and words that mean something to some argument, so that a draw gets past the first check.
_CHAT_WORDS = ("role", "user", "content", "type", "text", "function", "name", "tool_calls", "arguments", "documents")
_SCHEMA_WORDS = ("parameters", "object", "properties", "required", "enum")
_LOAD_WORDS = ("model_type", "llama", "hidden_size", "rope_parameters.rope_theta", "default", "int8", "auto", "cpu")
_WORDS = st.sampled_from(_CHAT_WORDS + _SCHEMA_WORDS + _LOAD_WORDS)
_TEXTS = _WORDS | st.text(st.characters(exclude_characters="/~."), max_size=8)
_LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-3, 300),
    st.integers(min_value=2**31),
    st.floats(),
    _TEXTS,
    st.binary(max_size=4).filter(lambda data: not set(data) & set(b"/~.")),
    st.sampled_from(list(catalogue())).map(Odd),
)


def _containers(inner):
    keys = _TEXTS | st.integers()
    return st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(keys, inner, max_size=3)


anything = _LEAVES | _containers(_LEAVES | _containers(_LEAVES))


@st.composite
def damaged(draw, value):
    """A copy of a valid value, with one part of it replaced by anything."""
    if not (isinstance(value, dict | list) and value):
        return draw(anything)
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    copy = value.copy()
    copy[key] = draw(damaged(value[key]) if draw(st.booleans()) else anything)
    return copy
