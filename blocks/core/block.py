"""What a block is."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor

from specloom.blocks.core.builder import Builder
from specloom.blocks.core.options import Options
from specloom.kernels.tracer import Tracer

OptionsT = TypeVar("OptionsT", bound=Options)


class Block(ABC, Generic[OptionsT]):
    """What a sublayer computes, such as attention. Its docstring is its entry in the reference."""

    options_type: ClassVar[type[Options]] = Options
    plan_role: ClassVar[str] = "default"  # what a precision plan calls its matrices: "attention" or "mlp"
    gates: ClassVar[tuple[str, ...]] = ()  # matrices that are small and sensitive, which its default leaves exact
    row_wise: ClassVar[bool] = False  # whether each row's output depends on that row alone, and no memory is kept
    # Whether it can run on several ranks. If it declares tensors on axes from `builder.split`, its output is then
    # summed over them; if it declares none, each computes all of it.
    declares_split: ClassVar[bool] = False

    @abstractmethod
    def __init__(self, options: OptionsT, builder: Builder) -> None:
        """Declare tensors and memory with `builder`. Raise `OptionError` for options that do not fit."""

    @abstractmethod
    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        """Emit the operations that take [tokens, hidden] to a new [tokens, hidden]. `x` must not change."""


Catalog = dict[str, type[Block[Any]]]
