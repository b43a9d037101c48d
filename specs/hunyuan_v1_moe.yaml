# Hunyuan-A13B: Hunyuan's attention, with routed experts and a shared one in every layer.
spec_version: 1
model_type: hunyuan_v1_moe
architectures: [HunYuanMoEV1ForCausalLM]
extends: [hunyuan_v1_dense, parts/experts, parts/gguf_experts]

config:
  defaults: {num_experts: 1, num_experts_per_tok: 1}
  aliases: {num_experts: num_local_experts, num_experts_per_tok: moe_topk}
  derived:
    top_k: $num_experts_per_tok if is_number($num_experts_per_tok) else $num_experts_per_tok[$layer]

layer:
  ffn:
    match: $sparse
    cases:
      true:
        width: $intermediate_size
        router: {top_k: $top_k, renormalize: true}
        shared: {width: $intermediate_size}

weights:
  safetensors:
    layer:
      ffn: {router: mlp.gate.wg, shared: {prefix: mlp.shared_mlp}}
  gguf:
    architecture: hunyuan-moe
    fixed:
      expert_feed_forward_length: $feed_forward_length
      expert_shared_feed_forward_length: $feed_forward_length
      expert_shared_count: 1
    metadata:
      expert_used_count: at($num_experts_per_tok, 0)
      expert_feed_forward_length: $intermediate_size
      expert_shared_feed_forward_length: $intermediate_size
      expert_shared_count: 1

fuzz:
  values: {num_experts_per_tok: [[2, 1, 3, 2, 1], 2, 1, 3]}  # a count for each layer, or one for all
