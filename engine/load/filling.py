"""Writing the weights into the memory that has been allocated for them."""

import math
from collections.abc import Sequence

from rich.console import Console
from rich.progress import Progress

from specloom.blocks.stack.decoder import Decoder
from specloom.engine.execute.torch_modes import plain_torch
from specloom.engine.expert_streaming.streaming import leave_on_disk
from specloom.weights.mapping.plan import LoadPlan
from specloom.weights.tensors import Tensors
from specloom.weights.transfer import randomize, transfer

READERS = 4  # threads; each holds a slice of a tensor, and more would only wait for memory


@plain_torch()
def read_weights(stacks: Sequence[Decoder], plans: Sequence[LoadPlan], tensors: Tensors) -> None:
    """Streamed experts are only told where they lie."""
    resident = leave_on_disk(stacks, plans, tensors)
    total = sum(math.prod(fill.shape) for plan in resident for fill in plan.fills)
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Loading", total=total)
        for plan in resident:
            transfer(plan, tensors, lambda count: progress.advance(task, count), READERS)


@plain_torch()
def draw_weights(stacks: Sequence[Decoder], seed: int) -> None:
    for index, stack in enumerate(stacks):
        randomize(stack.weights.parameters, seed + index)
