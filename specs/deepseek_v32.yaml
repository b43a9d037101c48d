# DeepSeek-V3.2: V3's latent attention and experts, where each query sees only the tokens that an indexer picks.
spec_version: 1
model_type: deepseek_v32
architectures: [DeepseekV32ForCausalLM]
extends: [parts/decoder, parts/token_indexer, parts/balanced_experts, parts/mlp_layer_types, parts/gguf_expert_groups,
          parts/gguf_token_indexer]

config:
  defaults: {max_position_embeddings: 163840, first_k_dense_replace: 3, num_nextn_predict_layers: 1,
             num_experts: 256, num_experts_per_tok: 8, moe_intermediate_size: 2048,
             n_group: 8, topk_group: 4, routed_scaling_factor: 2.5}

layer:
  ffn: {bias: false}

weights:
  gguf: {architecture: deepseek32}
