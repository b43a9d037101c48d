"""The host's side of a kernel: its arguments, its grid and its scratch memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from specloom.kernels.batch import Shape
from specloom.kernels.ops import Activation
from specloom.kernels.tracer import Workspace

# Triton compiles a kernel again when an integer argument becomes 1 or a multiple of 16.
# These arguments vary from step to step, so they are exempt.
kernel = triton.jit(do_not_specialize=["rows", "sequences", "splits", "split_steps", "pairs"])

View = tuple[Any, ...]  # a tensor, then the strides of all its axes but the last


def interpreting() -> bool:
    """Triton settles this for its own library when it is imported, whatever the environment says later."""
    return not isinstance(tl.sum, triton.JITFunction)


class Call:
    """One launch of one kernel. Constants and compiler options go by name."""

    def __init__(self, function: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        self.function = function
        self.grid = grid
        self.arguments = arguments
        # Triton's choice to fuse a multiply and an add depends on strides, so fusing would make the bits vary.
        self.constants = {"enable_fp_fusion": False, **constants}

    def __call__(self) -> None:
        if all(self.grid):
            self.function[self.grid](*self.arguments, **self.constants)


Calls = list[Callable[[], object]]


@dataclass(frozen=True)
class Target:
    """What launches are planned for."""

    workspace: Workspace
    processors: int  # how many programs it takes to occupy the device

    def scratch(self, index: int, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Valid until the next operation, which may be given the same memory."""
        return self.workspace.view(("scratch", index), shape, dtype)


def view(tensor: Tensor | None) -> View | None:
    return None if tensor is None else (tensor, *tensor.stride()[:-1])


def ragged_tiles(shape: Shape, height: int, rows_per_token: int = 1) -> int:
    """How many tiles `find_tile` may number, however the tokens are divided among the sequences."""
    return (shape.tokens * rows_per_token - 1) // height + shape.sequences


def short_runs(shape: Shape) -> bool:
    """Whether the step looks like decoding or verification. It picks the faster kernel; both are right for any step."""
    every_token_has_logits = shape.outputs == shape.tokens
    longest = 16 if every_token_has_logits else 4  # tokens a sequence, on average
    return shape.tokens <= longest * shape.sequences


def activation_constants(activation: Activation) -> dict[str, Any]:
    bounds = (activation.limit, activation.silu_cap, activation.up_cap)
    bound, silu_cap, up_cap = (float(value or 0) for value in bounds)
    limit = (bound, activation.limit_after, silu_cap, up_cap) if any(bounds) else None
    return {"FUNCTION": activation.function, "SLOPE": float(activation.slope), "LIMIT": limit}


@dataclass(frozen=True)
class Kernel:
    """All that the backend must know to run one kind of operation, and to check it on first use."""

    plan: Callable[[Any, Target], Calls]
    declines: Callable[[Any], str | None] = lambda op: None
    per_token: tuple[str, ...] = ()  # fields with a row for each token, besides those that samples.py names
    memory: tuple[str, ...] = ()  # the same, for fields with a row for each page
    sample: Callable[[Any, Any], dict[str, Any]] = lambda op, sample: {}  # fields that cannot be random in a `Sample`
