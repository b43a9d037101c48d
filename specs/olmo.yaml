# The first OLMo: LayerNorm with nothing to learn, and in some, clipped queries, keys and values.
spec_version: 1
model_type: olmo
architectures: [OlmoForCausalLM]
extends: parts/decoder

config:
  defaults: {clip_qkv: null}

norm: {block: layer_norm, eps: 1e-5, weight: false}

layer:
  mixer: {clip: $clip_qkv}
  ffn: {bias: false}

weights:
  gguf:
    architecture: olmo
    config: {clip_qkv: $attention.clamp_kqv or null}
    fixed: {attention.layer_norm_epsilon: 1e-5}
    metadata: {attention.layer_norm_epsilon: 1e-5}
    cautions:
      $heads_add_up: llama.cpp needs heads that add up to the hidden size
      not $attention_bias: llama.cpp has no bias on attention's output
