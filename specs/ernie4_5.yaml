# ERNIE 4.5 0.3B: llama with neighbouring channels rotated, and one flag for all biases.
spec_version: 1
model_type: ernie4_5
architectures: [Ernie4_5ForCausalLM]
extends: parts/decoder

config:
  defaults: {num_key_value_heads: 2, head_dim: 128, use_bias: false, rms_norm_eps: 1e-5,
             tie_word_embeddings: true, rope_theta: 500000.0, max_position_embeddings: 131072}

layer:
  mixer: {bias: $use_bias, rope: {layout: interleaved}}
  ffn: {bias: $use_bias}

weights:
  gguf:
    architecture: ernie4_5
    config: {use_bias: $config.attention_bias}
    cautions:
      not $use_bias: llama.cpp has no biases in the MLP
    names: {layer: {mixer: {permuted: $remove}}}
