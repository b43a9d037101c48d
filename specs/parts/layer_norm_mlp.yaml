# LayerNorm and an ungated MLP, in place of llama's RMSNorm and gated one.
spec_version: 1

config:
  defaults: {layer_norm_eps: 1e-5}

norm: {block: layer_norm, eps: $layer_norm_eps}

layer:
  ffn: {block: mlp, width: $intermediate_size, activation: $hidden_act, bias: $mlp_bias}

weights:
  gguf:  # used only by a spec that names its GGUF architecture
    config: {layer_norm_eps: $attention.layer_norm_epsilon or $attention.layer_norm_rms_epsilon}
