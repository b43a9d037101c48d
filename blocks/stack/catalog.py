"""This folder's blocks, by the names that specs use."""

from specloom.blocks.core.block import Catalog
from specloom.blocks.stack.layer_inputs import GatedLayerInput

BLOCKS: Catalog = {
    "gated_layer_input": GatedLayerInput,
}
