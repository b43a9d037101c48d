"""This folder's blocks, by the names that specs use."""

from specloom.blocks.core.block import Catalog
from specloom.blocks.stack.alternating_updates import AlternatingUpdates
from specloom.blocks.stack.gated_streams import GatedStreams
from specloom.blocks.stack.hyper_connections import HyperConnections
from specloom.blocks.stack.layer_inputs import GatedLayerInput
from specloom.blocks.stack.small_blocks import Identity, Linear, LowRankResidual

BLOCKS: Catalog = {
    "alternating_updates": AlternatingUpdates,
    "gated_layer_input": GatedLayerInput,
    "gated_streams": GatedStreams,
    "hyper_connections": HyperConnections,
    "identity": Identity,
    "linear": Linear,
    "low_rank_residual": LowRankResidual,
}
