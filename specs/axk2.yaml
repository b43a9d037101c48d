# A.X K2: latent attention with an indexer and an output gate, and a low-rank gate after most norms.
spec_version: 1
model_type: axk2
architectures: [AXK2ForCausalLM]
extends: [parts/decoder, parts/token_indexer, parts/balanced_experts, parts/mlp_layer_types]

config:
  defaults: {kv_lora_rank: 128, q_lora_rank: 384, qk_nope_head_dim: 64, qk_rope_head_dim: 32, v_head_dim: 64,
             max_position_embeddings: 131072, num_experts: 128, num_experts_per_tok: 8, moe_intermediate_size: 512,
             routed_scaling_factor: 2.5, moe_layer_freq: 1, index_n_heads: 16, gated_norm_rank: 16}
  per_layer:
    mlp_layer_types: sparse if $layer >= $first_k_dense_replace and $layer % $moe_layer_freq == 0 else dense
  # With groups, transformers scores an expert outside the best ones as 0, so it can still be chosen.
  fixed: {n_group: [null, 1], topk_group: [null, 1]}

layer:
  mixer_input: {norm: before, block: low_rank_gate, rank: $gated_norm_rank, output: gated}
  mixer: {input: gated, norm: [], q_from_both: true, output_gate: per_channel}
  ffn_input:
    match: $sparse
    cases:
      true: {norm: before, block: low_rank_gate, rank: $gated_norm_rank, output: gated}
  ffn:
    bias: false
    match: $sparse
    cases:
      true: {input: gated, norm: [], router: {groups: $remove}}

weights:
  safetensors:  # each tensor has transformers' name, and its maker's
    layer:
      mixer_input: {prefix: input_layernorm, norm: norm, down: [mlp.fc1, W_down], up: [mlp.fc2, W_up]}
      mixer:
        latent_attention:
          q+gate: [{name: q_gate_proj, ungroup: heads}, {name: q_b_proj, ungroup: heads}]
      ffn_input: {prefix: post_attention_layernorm, norm: norm, down: [mlp.fc1, W_down], up: [mlp.fc2, W_up]}
