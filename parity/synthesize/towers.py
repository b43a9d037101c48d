"""The tensors that a pass over text never reads, such as a vision tower's, and patterns that skip them."""

import re
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from specloom.parity.reference import logits_of
from specloom.parity.synthesize.placing import NAMES
from specloom.registry.language.editing import at, edited
from specloom.registry.language.tree import Map, walk
from specloom.weights.mapping.names import alternatives
from specloom.weights.readers.live import as_saved


class _Reads(TorchFunctionMode):
    """Notes the address of each tensor whose values are read."""

    def __init__(self) -> None:
        super().__init__()
        self.addresses: dict[int, None] = {}  # in order

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, bool | torch.dtype | torch.device | torch.Size):
            operands = (each for argument in args for each in (argument if type(argument) is tuple else [argument]))
            for _, operand in walk([*operands, kwargs]):
                if isinstance(operand, Tensor):
                    self.addresses.setdefault(id(operand))
        return result


def stored_tensors(module: Any, tokens: Sequence[int]) -> tuple[dict[str, Tensor], list[str]]:
    """A checkpoint's tensors that the tokens need, in the order of their first use, and patterns for the others.

    A tied tensor comes once. A tensor counts as needed if its like in another layer or expert is.
    """
    # In reverse, so that a tied tensor keeps its first name.
    live = reversed(module.state_dict(keep_vars=True).items())
    state = dict(reversed({tensor.data_ptr(): (name, tensor) for name, tensor in live}.values()))
    with _Reads() as reads:
        logits_of(module, tokens)
    order = {address: index for index, address in enumerate(reads.addresses)}

    # Saving may rename, split or join tensors, so each one's place in the order is sent through it as its values.
    never = float(len(order))
    marks = {name: torch.full(tensor.shape, float(order.get(id(tensor), never))) for name, tensor in state.items()}
    first_use = {name: float(mark.min()) if mark.numel() else never for name, mark in _saved(module, marks).items()}
    needed = {_pattern(name) for name, use in first_use.items() if use != never}

    saved = _saved(module, {name: tensor.detach() for name, tensor in state.items()})
    names = sorted((name for name in saved if _pattern(name) in needed), key=first_use.__getitem__)
    skipped = {_widest(_pattern(name), needed) for name in saved.keys() - names}
    return {name: saved[name].contiguous() for name in names}, sorted(skipped)


def with_skips(tree: Map, patterns: Sequence[str]) -> Map:
    """The tree itself, if it skips all of these already."""
    skip = alternatives(at(tree, (*NAMES, "skip")))
    missing = [pattern for pattern in patterns if not any(fnmatchcase(pattern, str(rule)) for rule in skip)]
    return edited(tree, (*NAMES, "skip"), [*skip, *missing]) if missing else tree


def _saved(module: Any, state: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    return as_saved(module, state) if hasattr(module, "save_pretrained") else state


def _pattern(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def _widest(pattern: str, needed: Collection[str]) -> str:
    """For the outermost module around a tensor that holds nothing needed."""
    words = pattern.split(".")
    stems = (".".join(words[:depth]) + "." for depth in range(1, len(words)))
    return next((f"{stem}*" for stem in stems if not any(name.startswith(stem) for name in needed)), pattern)
