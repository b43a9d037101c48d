# Param-2: sarvam_moe with other defaults.
spec_version: 1
model_type: param2moe
architectures: [Param2MoEForCausalLM]
extends: sarvam_moe

config:
  defaults: {num_key_value_heads: 8, max_position_embeddings: 32768, rope_theta: 500000.0,
             tie_word_embeddings: true, num_experts: 64, n_shared_experts: 2, moe_intermediate_size: 2048}

weights:
  gguf: {architecture: bailingmoe2, when: false}
