# Over parts/gguf, for sigmoid-scored experts beside shared ones, after some dense layers.
spec_version: 1
extends: [gguf_experts, gguf_skipped_drafts]

weights:
  gguf:
    config:
      first_k_dense_replace: $leading_dense_block_count or 0
      mlp_layer_types: dense if $layer < $config.first_k_dense_replace else sparse
      n_shared_experts: $expert_shared_count or 0
      norm_topk_prob: $expert_weights_norm or false
      routed_scaling_factor: $expert_weights_scale or 1.0
    fixed: {expert_gating_func: 2, expert_weights_scale: $remove}  # 1 is softmax, and 2 is sigmoid
    derived:
      dense_layers: len(positions($mlp_layer_types, 'dense')) if $mlp_layer_types else $first_k_dense_replace or 0
    metadata:
      leading_dense_block_count: min($dense_layers, $num_hidden_layers)
      expert_gating_func: 2
