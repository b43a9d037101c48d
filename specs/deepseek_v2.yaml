# DeepSeek-V2, V2-Lite and Coder-V2: latent attention, and experts chosen by a softmax.
spec_version: 1
model_type: deepseek_v2
architectures: [DeepseekV2ForCausalLM]
extends: [llama, parts/latent_attention, parts/experts, parts/gguf_expert_groups, parts/gguf_latent_attention]

config:
  required: [intermediate_size, num_attention_heads, num_experts_per_tok]
  defaults: {num_experts: 64, moe_intermediate_size: 1407, n_shared_experts: 2, first_k_dense_replace: 0,
             topk_method: greedy, n_group: null, topk_group: null, routed_scaling_factor: 1.0,
             num_experts_per_tok: $remove}
  aliases: {num_experts: n_routed_experts}
  derived: {sparse: $layer >= $first_k_dense_replace, rope_interleave: true}
  fixed: {norm_topk_prob: false}  # DeepSeek's own code obeys it, and transformers does not

layer:
  ffn:
    match: $sparse
    cases:
      true:
        router:
          scale: $routed_scaling_factor
          match: $topk_method
          cases: {greedy: {}, group_limited_greedy: {groups: {count: $n_group, top_k: $topk_group}}}
        shared: {width: $moe_intermediate_size * $n_shared_experts, bias: $mlp_bias}

weights:
  gguf:
    architecture: deepseek2
    config:
      topk_method: group_limited_greedy if $config.topk_group < $config.n_group else greedy
    fixed: {expert_gating_func: 1}
    derived: {drops_groups: $topk_method == group_limited_greedy and $topk_group < $n_group}
    metadata: {expert_gating_func: 1}
    vectors: $remove
    cautions:
      not $mlp_bias: llama.cpp has no biases in this MLP

fuzz:
  assume:
    $kv_lora_rank % 2 == $qk_nope_head_dim % 2 == 0: transformers views pairs of channels as complex numbers
