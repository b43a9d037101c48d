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
