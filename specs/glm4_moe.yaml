# GLM-4.5 and 4.6.
spec_version: 1
model_type: glm4_moe
architectures: [Glm4MoeForCausalLM]
extends: [parts/decoder, parts/qk_norm, parts/balanced_experts, parts/gguf_glm4_moe]

config:
  defaults: {num_key_value_heads: 8, max_position_embeddings: 131072, rms_norm_eps: 1e-5, use_qk_norm: false,
             partial_rotary_factor: 0.5, num_experts: 128, num_experts_per_tok: 8,
             num_nextn_predict_layers: 1}

layer:
  mixer: {out_bias: false, qk_norm: $use_qk_norm, rope: {partial: true}}
  ffn: {bias: false}

weights:
  gguf:
    architecture: glm4moe
    config:
      use_qk_norm: $shapes['blk.0.attn_q_norm.weight'] != null
