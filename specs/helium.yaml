# Helium 1: llama with neighbouring channels rotated.
spec_version: 1
model_type: helium
architectures: [HeliumForCausalLM]
extends: llama

config:
  defaults: {num_key_value_heads: 20, head_dim: 128, rms_norm_eps: 1e-8, rope_theta: 100000.0,
             max_position_embeddings: 4096}
  constraints:
    $head_dim * $num_attention_heads == $hidden_size: the heads must add up to the hidden size

layer:
  mixer: {out_bias: false, rope: {layout: interleaved}}

fuzz:
  values: {head_dim: [$hidden_size // $num_attention_heads]}
