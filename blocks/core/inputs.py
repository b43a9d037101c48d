"""The names of what a span may give the blocks beside its tokens. Each has a row for each token."""

ROWS = "rows"  # [width]: added to the token's vector
REPLACED = "replaced"  # [1]: 1 where the token's own vector is dropped first
ROTARY_SHIFTS = "rotary shifts"  # int32 [pairs]: how far each pair's position lies from the token's
SPANS = "spans"  # int32 [2], as `Attend` takes them, for every layer
WINDOW_SPANS = "window spans"  # the same, for only the layers that have a window
TILES = "tiles"  # the same, for the layers that see a tile of an image
TOKEN_TYPES = "token types"  # int32
POSITION_ROWS = "position rows"  # int32: the row of a learned table, where that is not simply the position's


def rows_after(layer: int) -> str:
    """[hidden]: added to the residual stream after that layer."""
    return f"rows after layer {layer}"
