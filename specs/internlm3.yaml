# InternLM 3: llama with other spellings of its biases.
spec_version: 1
model_type: internlm3
architectures: [InternLM3ForCausalLM]
extends: llama

config:
  defaults: {num_key_value_heads: 2, head_dim: 128, rms_norm_eps: 1e-5, max_position_embeddings: 32768}
  aliases: {attention_bias: qkv_bias, mlp_bias: bias}
  constraints:
    $attention_bias == $mlp_bias: biases on only some of the projections are not implemented

weights:
  gguf: {architecture: llama, when: false}
