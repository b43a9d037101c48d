"""The blocks by name: our own, and those of the entry-point group `specloom.blocks`."""

from functools import cache
from importlib.metadata import entry_points
from typing import Any

from specloom.blocks.attention import catalog as attention
from specloom.blocks.compressed import catalog as compressed
from specloom.blocks.core.block import Block
from specloom.blocks.ffn import catalog as ffn
from specloom.blocks.ngram import catalog as ngram
from specloom.blocks.recurrent import catalog as recurrent
from specloom.blocks.stack import catalog as stack
from specloom.errors import SpecError

_FOLDERS = (attention, compressed, ffn, ngram, recurrent, stack)
BUILT_IN = dict(sorted((name, block) for folder in _FOLDERS for name, block in folder.BLOCKS.items()))


def block_names() -> list[str]:
    return sorted({*BUILT_IN, *entry_points(group="specloom.blocks").names})


@cache
def find_block(name: str) -> type[Block[Any]] | None:
    """A package's block is imported only when a spec names it, so a broken one harms no other."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    points = {point.value: point for point in entry_points(group="specloom.blocks", name=name)}
    if not points:
        return None
    if len(points) > 1:
        raise SpecError(f'the block "{name}" is provided by both {" and ".join(sorted(points))}. Uninstall one.')
    (point,) = points.values()
    try:
        block = point.load()
    except Exception as error:
        raise SpecError(f'the block "{name}" ({point.value}) cannot be imported: {error}') from error
    if not (isinstance(block, type) and issubclass(block, Block)):
        raise SpecError(f'the block "{name}" ({point.value}) is not a specloom.experimental.Block.')
    return block
