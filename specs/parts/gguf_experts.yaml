# GGUF's metadata for experts in every layer, over parts/gguf. No key says whether their weights are renormalised.
spec_version: 1

weights:
  gguf:
    config:
      intermediate_size: $feed_forward_length or $expert_feed_forward_length
      num_experts: $expert_count
      num_local_experts: $expert_count
      num_experts_per_tok: $expert_used_count
      moe_intermediate_size: $expert_feed_forward_length or $feed_forward_length // $expert_used_count
      shared_expert_intermediate_size: $expert_shared_feed_forward_length or $feed_forward_length
      norm_topk_prob: true
    fixed: {expert_count: $expert_count}
    metadata:
      expert_feed_forward_length: $moe_intermediate_size or $intermediate_size
    cautions:
      not $attention_bias: llama.cpp has no bias on the attention's output here
