"""The blocks by name: our own, and those of the entry-point group `specloom.blocks`."""

from functools import cache
from importlib.metadata import entry_points
from typing import Any

from specloom.blocks.attention.grouped_query import Attention
from specloom.blocks.attention.latent import LatentAttention
from specloom.blocks.core.block import Block
from specloom.blocks.ffn.mlp import GatedMlp, Mlp
from specloom.blocks.ffn.moe import MixtureOfExperts
from specloom.blocks.ffn.xielu import XieluMlp
from specloom.blocks.recurrent.gated_delta_net import GatedDeltaNet
from specloom.blocks.recurrent.short_convolution import ShortConvolution
from specloom.blocks.recurrent.state_space import StateSpace
from specloom.blocks.stack.layer_inputs import GatedLayerInput
from specloom.errors import SpecError

BUILT_IN: dict[str, type[Block[Any]]] = {
    "attention": Attention,
    "gated_delta_net": GatedDeltaNet,
    "gated_layer_input": GatedLayerInput,
    "gated_mlp": GatedMlp,
    "latent_attention": LatentAttention,
    "mlp": Mlp,
    "moe": MixtureOfExperts,
    "short_convolution": ShortConvolution,
    "state_space": StateSpace,
    "xielu_mlp": XieluMlp,
}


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
