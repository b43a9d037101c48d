"""Every value that one layer of the reference computes, to look ours up among."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from specloom.parity.reference import logits_of

SAME = 4e-5  # the most RMS error between two values that are the same, as a fraction of their RMS


class Intermediates(TorchFunctionMode):
    """Records the values of the given widths. Each token's numbers are sorted, so that no layout has to be known."""

    def __init__(self, module: Any, layer: torch.nn.Module, tokens: Sequence[int], widths: Collection[int]) -> None:
        super().__init__()
        self._tokens = len(tokens)
        self._widths = widths
        self._seen: dict[int, list[Tensor]] = defaultdict(list)
        self._watching = False
        hooks = [
            layer.register_forward_pre_hook(lambda *_: self._watch(True)),
            layer.register_forward_hook(lambda *_: self._watch(False)),
        ]
        try:
            with self:
                logits_of(module, tokens)
        finally:
            for hook in hooks:
                hook.remove()

    def include(self, ours: Tensor) -> bool:
        """Whether the reference computes `ours`, a [tokens, ...] value, in any order of its columns."""
        rows = _sorted_rows(ours)
        return any(bool((rows - theirs).norm() <= SAME * rows.norm()) for theirs in self._seen[rows.shape[1]])

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._watching:
            values = result if isinstance(result, tuple | list) else [result]
            for value in values:
                self._keep(value)
        return result

    def _watch(self, watching: bool) -> None:
        self._watching = watching

    def _keep(self, value: Any) -> None:
        if not isinstance(value, Tensor) or not value.is_floating_point():
            return
        width, left_over = divmod(value.numel(), self._tokens)
        if left_over or width not in self._widths or not value.isfinite().all():
            return
        # Any axis that is as long as the sequence may be that of the tokens.
        for axis in (axis for axis, size in enumerate(value.shape) if size == self._tokens):
            self._seen[width].append(_sorted_rows(value.movedim(axis, 0)))


def _sorted_rows(value: Tensor) -> Tensor:
    return value.detach().reshape(len(value), -1).float().cpu().sort(dim=1).values
