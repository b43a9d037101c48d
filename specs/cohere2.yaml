# Command R7B and Command A: rotation in the sliding layers, and no positions in the others.
spec_version: 1
model_type: cohere2
architectures: [Cohere2ForCausalLM]
extends: [cohere, parts/windows, parts/gguf_windows]

config:
  defaults: {sliding_window_pattern: 4, rope_theta: 10000.0}
  per_layer:
    layer_types: sliding_attention if ($layer + 1) % $sliding_window_pattern else full_attention

layer:
  mixer:
    qk_norm: $remove
    match: $layer_types[$layer]
    cases: {sliding_attention: {}, full_attention: {rope: null}}

weights:
  gguf:
    architecture: cohere2
    cautions:
      (not $use_qk_norm) == ($num_hidden_layers < 64): $remove

fuzz:
  values: {sliding_window: [4, 2, 7, 16, 17]}  # transformers fails on null
