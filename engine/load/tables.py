"""Which look-up tables stay on disk. The memory plan decides it, for all that can or for none."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from specloom.blocks.core.weight_set import Table
from specloom.blocks.stack.decoder import Decoder
from specloom.engine.execute.placement import in_units


def streamable_bytes(stacks: Sequence[Decoder], dtype: torch.dtype) -> int:
    return sum(table.band.nbytes(dtype) for table in _streamable(stacks))


def keep_tables_in_memory(stacks: Sequence[Decoder]) -> None:
    for table in _streamable(stacks):
        table.streamable = False


def leave_tables_on_disk(stacks: Sequence[Decoder]) -> None:
    for table in _streamable(stacks):
        table.on_disk = True


@contextmanager
def on_disk(stacks: Sequence[Decoder]) -> Iterator[None]:
    """Within it, the stacks are sized and traced as if their tables had been left on disk."""
    before = {table: table.on_disk for table in _streamable(stacks)}
    leave_tables_on_disk(stacks)
    try:
        yield
    finally:
        for table, was in before.items():
            table.on_disk = was


def tables_notice(size: int) -> str:
    return f"{in_units(size)} of look-up tables stay on disk, and each step reads only the rows that it needs."


def _streamable(stacks: Sequence[Decoder]) -> list[Table]:
    return [table for stack in stacks for table in stack.weights.tables if table.streamable]
