# DeepSeek-V3 and R1, and Moonlight: latent attention and bias-balanced experts.
spec_version: 1
model_type: deepseek_v3
architectures: [DeepseekV3ForCausalLM]
extends: [parts/decoder, parts/latent_attention, parts/balanced_experts, parts/gguf_expert_groups,
          parts/gguf_latent_attention]

config:
  defaults: {max_position_embeddings: 4096, first_k_dense_replace: 3, num_nextn_predict_layers: 1,
             num_experts: 256, num_experts_per_tok: 8, moe_intermediate_size: 2048,
             n_group: 8, topk_group: 4, routed_scaling_factor: 2.5}

layer:
  ffn: {bias: false}

weights:
  gguf:
    architecture: deepseek2
    when: $expert_count and ($shapes['blk.*.exp_probs_b.bias'] or not $shapes['blk.*.ffn_gate_inp.weight'])
    fixed:
      expert_gating_func: 2 if $shapes['blk.*.ffn_gate_inp.weight'] else $expert_gating_func
