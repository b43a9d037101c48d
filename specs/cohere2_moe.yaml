# Cohere's mixtures of experts: attention and experts side by side, after one norm.
spec_version: 1
model_type: cohere2_moe
architectures: [Cohere2MoeForCausalLM]
extends: [parts/decoder, parts/local_rope, parts/experts, parts/mlp_layer_types, parts/gguf_routing, parts/gguf_windows]

config:
  defaults: {head_dim: 128, max_position_embeddings: 8192, tie_word_embeddings: true, logit_scale: 0.0625,
             rms_norm_eps: null, layer_norm_eps: 1e-5, sliding_window_pattern: 4, first_k_dense_replace: 0,
             prefix_dense_sliding_window_pattern: 1, expert_selection_fn: softmax, norm_topk_prob: true,
             num_shared_experts: 0, shared_expert_combination_strategy: average}
  if_null: {prefix_dense_intermediate_size: $intermediate_size}
  derived:
    partial_rotary_factor: null  # only the one within the rotary settings counts
    slides: ($layer + 1) % $prefix_dense_sliding_window_pattern if $layer < $first_k_dense_replace
      else ($layer + 1 - $first_k_dense_replace) % $sliding_window_pattern
  per_layer:
    layer_types: sliding_attention if $slides else full_attention
  fixed: {rope_scaling: null}  # transformers takes this key, and never applies it

norm:
  match: $rms_norm_eps == null
  cases:
    true: {block: layer_norm, eps: $layer_norm_eps, bias: false}

layer:
  mixer:
    rope:
      layout: interleaved
      match: $layer_types[$layer] == full_attention and ($sparse or $prefix_dense_sliding_window_pattern != 1)
      cases: {true: null}
  ffn:
    norm: shared
    parallel: true
    width: $prefix_dense_intermediate_size
    bias: false
    match: $sparse
    cases:
      true:
        width: $intermediate_size
        router:
          scoring: $expert_selection_fn
          renormalize: $norm_topk_prob or $expert_selection_fn == softmax
        match: $num_shared_experts
        cases:
          true:
            shared: {width: $intermediate_size * $num_shared_experts}
            branch_scale: {match: $shared_expert_combination_strategy, cases: {sum: 1, average: 0.5}}

head: {scale: $logit_scale}

weights:
  gguf:
    architecture: cohere2moe
    config:
      intermediate_size: $expert_feed_forward_length
      prefix_dense_intermediate_size: $feed_forward_length or $expert_feed_forward_length
      rms_norm_eps: $attention.layer_norm_rms_epsilon or null
      layer_norm_eps: $attention.layer_norm_epsilon or 1e-5
      logit_scale: $logit_scale
      expert_selection_fn: softmax if $expert_gating_func == 1 else sigmoid
      num_shared_experts: $expert_shared_count or 0
    fixed: {expert_gating_func: [1, 2], expert_weights_scale: [0.0, 1.0]}
    metadata:
      feed_forward_length: $prefix_dense_intermediate_size
      expert_feed_forward_length: $intermediate_size
      expert_gating_func: 1 if $expert_selection_fn == softmax else 2
      expert_shared_feed_forward_length: $intermediate_size * $num_shared_experts or null
      expert_weights_norm: $norm_topk_prob or $expert_selection_fn == softmax
    names: {layer: {mixer: {permuted: $remove}}}
