"""What every operation has."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeVar

from torch import Tensor

__all__ = ["Activation", "Function", "Op", "Table"]


Function = Literal["identity", "silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid", "tanh"]


@dataclass(frozen=True)
class Activation:
    """f(x) alone, or f(x) * (y + offset) in a gated unit."""

    function: Function = "identity"
    slope: float = 1.0  # silu only: x * sigmoid(slope * x)
    limit: float | None = None  # first clamps x from above, and y on both sides
    offset: float = 0.0
    limit_after: bool = False  # the limit clamps f(x) in place of x
    silu_cap: float | None = None  # silu only: its factor x becomes cap * tanh(x / cap)
    up_cap: float | None = None  # so does y, first


class Op:
    @property
    def name(self) -> str:
        return type(self).__name__

    def _expect(self, tensor: Tensor | None, *shape: int) -> None:
        if tensor is not None and (
            tensor.shape != shape or (tensor.numel() and shape[-1] > 1 and tensor.stride(-1) != 1)
        ):
            raise ValueError(f"{self.name}: {list(tensor.shape)} is not {list(shape)} with dense rows")

    def _expect_scales(self, pages: Tensor, scales: Tensor | None) -> None:
        self._require(pages.is_floating_point() == (scales is None), "int8 pages, and only those, have scales")
        self._expect(scales, *pages.shape[:3])

    def _require(self, holds: bool, what: str) -> None:
        if not holds:
            raise ValueError(f"{self.name}: {what}")


_ResultT = TypeVar("_ResultT")
Table = dict[type[Op], Callable[..., _ResultT]]  # what a backend calls for each kind of operation
