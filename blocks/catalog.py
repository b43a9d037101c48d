"""The blocks by name: our own, those that a script registers, and those of the entry-point group `specloom.blocks`."""

import inspect
import re
from functools import cache
from importlib.metadata import entry_points
from typing import Any

from specloom.blocks.attention import catalog as attention
from specloom.blocks.compressed import catalog as compressed
from specloom.blocks.core.block import Block, Catalog
from specloom.blocks.core.options import Options
from specloom.blocks.ffn import catalog as ffn
from specloom.blocks.ngram import catalog as ngram
from specloom.blocks.recurrent import catalog as recurrent
from specloom.blocks.stack import catalog as stack
from specloom.blocks.vision import catalog as vision
from specloom.errors import SpecError

_FOLDERS = (attention, compressed, ffn, ngram, recurrent, stack, vision)
BUILT_IN = dict(sorted((name, block) for folder in _FOLDERS for name, block in folder.BLOCKS.items()))


# These names are always ours. Any other may be a user's, so that a block added since never takes the place of theirs.
_RESERVED = {"attention", "gated_delta_net", "gated_layer_input", "gated_mlp", "latent_attention", "mlp", "moe"}
_RESERVED |= {"short_convolution", "state_space", "xielu_mlp"}

registered: Catalog = {}  # by specloom.register


def register_block(block: type) -> None:
    """Specs name it by its class, in snake case. It replaces one of that name, as when a notebook's cell runs again."""
    if not issubclass(block, Block):
        raise SpecError(f"{block.__name__} is not a specloom.experimental.Block.")
    if inspect.isabstract(block):
        raise SpecError(f"{block.__name__} must define {' and '.join(sorted(block.__abstractmethods__))}.")
    if not (isinstance(block.options_type, type) and issubclass(block.options_type, Options)):
        raise SpecError(f"{block.__name__}.options_type must be a subclass of specloom.experimental.Options.")
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", block.__name__).lower()
    if name in _RESERVED:
        raise SpecError(f'{block.__name__} would take the name of the built-in block "{name}". Rename the class.')
    registered[name] = block


def block_names() -> list[str]:
    return sorted({*BUILT_IN, *registered, *entry_points(group="specloom.blocks").names})


def find_block(name: str) -> type[Block[Any]] | None:
    if name in _RESERVED:
        return BUILT_IN[name]
    return registered.get(name) or _installed(name) or BUILT_IN.get(name)


@cache
def _installed(name: str) -> type[Block[Any]] | None:
    """A package's block is imported only when a spec names it, so a broken one harms no other."""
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
