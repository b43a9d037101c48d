# A sliding window in the layers that `layer_types` marks. Replace the rule for a config that has no list.
spec_version: 1

config:
  defaults: {sliding_window: 4096}
  per_layer:
    layer_types: sliding_attention if $sliding_window else full_attention

layer:
  mixer:
    window:
      match: $layer_types[$layer]
      cases: {full_attention: null, sliding_attention: $sliding_window}

fuzz:
  assume:
    $sliding_window or sliding_attention not in $layer_types: transformers cannot slide without a window
