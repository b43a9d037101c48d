# GGUF's metadata and names for hyper-connections, over parts/gguf.
spec_version: 1

weights:
  gguf:
    config: {hc_mult: $hyper_connection.count, hc_eps: $hyper_connection.epsilon}
    names:
      residual: {projection: output_hc_fn, scale: output_hc_scale, offset: output_hc_base}
      layer:
        mixer:
          residual: {projection: hc_attn_fn, scale: hc_attn_scale, offset: hc_attn_base}
        ffn:
          residual: {projection: hc_ffn_fn, scale: hc_ffn_scale, offset: hc_ffn_base}
