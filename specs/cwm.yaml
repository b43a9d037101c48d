# Code World Model: llama with a window in three layers of four.
spec_version: 1
model_type: cwm
architectures: [CwmForCausalLM]
extends: [llama, parts/windows]

config:
  defaults: {num_key_value_heads: 8, head_dim: 128, rms_norm_eps: 1e-5, sliding_window: 8192,
             rope_theta: 1000000.0, max_position_embeddings: 131072}
  if_null:
    rope_parameters: {rope_type: llama3, rope_theta: 1000000.0, factor: 16.0, low_freq_factor: 1.0,
                      high_freq_factor: 4.0, original_max_position_embeddings: 8192}
  per_layer:
    layer_types: sliding_attention if $layer % 4 else full_attention

layer:
  mixer: {bias: false}
