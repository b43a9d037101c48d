# Sliding layers with rotary positions, among layers that see everything and have none.
spec_version: 1
extends: windows

layer:
  mixer:
    rope:
      match: $layer_types[$layer] == full_attention
      cases: {true: null}

fuzz:
  assume:
    $sliding_window: transformers makes a sliding mask even where no layer slides
