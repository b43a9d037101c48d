# GLM-4.7-Flash: the mathematics of deepseek_v3, with a list to say which layers have experts.
spec_version: 1
model_type: glm4_moe_lite
architectures: [Glm4MoeLiteForCausalLM]
extends: [deepseek_v3, parts/mlp_layer_types]

config:
  defaults: {q_lora_rank: 768, qk_nope_head_dim: 192, v_head_dim: 256, rms_norm_eps: 1e-5,
             max_position_embeddings: 202752, num_experts: 64, num_experts_per_tok: 4,
             moe_intermediate_size: 1536, n_group: 1, topk_group: 1, routed_scaling_factor: 1.8}
  derived: {first_k_dense_replace: 1}

weights:
  gguf: {architecture: deepseek2, when: false}
