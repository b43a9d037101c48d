# Over parts/gguf, for files that count draft layers among their blocks, where the spec has no draft head to use them.
spec_version: 1

weights:
  gguf:
    config:
      num_hidden_layers: $block_count - ($nextn_predict_layers or 0)
      num_nextn_predict_layers: $nextn_predict_layers or 0
    fixed: {nextn_predict_layers: $remove}
    metadata: {block_count: $num_hidden_layers, nextn_predict_layers: null}
    names: {draft_layers: $outer.num_nextn_predict_layers}
