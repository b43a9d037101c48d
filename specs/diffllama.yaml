# DiffLlama: llama, where each pair of heads subtracts one attention map from another.
spec_version: 1
model_type: diffllama
architectures: [DiffLlamaForCausalLM]
extends: parts/decoder

config:
  defaults: {rms_norm_eps: 1e-5}

layer:
  mixer:
    block: differential_attention
    heads: $num_attention_heads
    kv_heads: $num_key_value_heads
    head_dim: $head_dim
    bias: $attention_bias
    rope: {settings: $rope_parameters}
    lambda_init: 0.8 - 0.6 * 2.718281828459045 ** (-0.3 * $layer)
  ffn: {bias: false}

weights:
  safetensors:
    layer:
      mixer: {lambda_q1: self_attn.lambda_q1, lambda_k1: self_attn.lambda_k1,
              lambda_q2: self_attn.lambda_q2, lambda_k2: self_attn.lambda_k2}

fuzz:
  values: {attention_dropout: [0.0]}  # transformers refuses any other
