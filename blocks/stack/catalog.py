"""This folder's blocks, by the names that specs use."""

from specloom.blocks.core.block import Catalog
from specloom.blocks.stack.alternating_updates import AlternatingUpdates
from specloom.blocks.stack.gated_streams import GatedStreams
from specloom.blocks.stack.hyper_connections import HyperConnections
from specloom.blocks.stack.layer_inputs import GatedLayerInput
from specloom.blocks.stack.one_stream import AffineSum, Interpolation
from specloom.blocks.stack.over_depth import DepthAttention
from specloom.blocks.stack.small_blocks import Identity, Linear, LowRankResidual
from specloom.blocks.stack.weighted_sum import WeightedSum

BLOCKS: Catalog = {
    "affine_sum": AffineSum,
    "alternating_updates": AlternatingUpdates,
    "depth_attention": DepthAttention,
    "gated_layer_input": GatedLayerInput,
    "gated_streams": GatedStreams,
    "hyper_connections": HyperConnections,
    "identity": Identity,
    "interpolation": Interpolation,
    "linear": Linear,
    "low_rank_residual": LowRankResidual,
    "weighted_sum": WeightedSum,
}
