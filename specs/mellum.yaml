# Mellum 2: experts, a norm on queries and keys, and rotary settings for each kind of layer.
spec_version: 1
model_type: mellum
architectures: [MellumForCausalLM]
extends: [parts/decoder, parts/qk_norm, parts/windows, parts/rope_by_kind_only, parts/experts, parts/mlp_layer_types,
          parts/gguf_experts, parts/gguf_skipped_drafts, parts/gguf_windows, parts/gguf_rope_by_kind]

config:
  defaults: {num_key_value_heads: 4, head_dim: 128, sliding_window: 1024, max_position_embeddings: 131072,
             num_experts: 64, num_experts_per_tok: 8, moe_intermediate_size: 896, norm_topk_prob: true}
  aliases: {num_experts: num_local_experts}
  derived: {first_k_dense_replace: 0}
  per_layer: {layer_types: full_attention}

layer:
  ffn: {bias: false}

weights:
  safetensors:
    skip: [mtp.*]  # the draft head
  gguf:
    architecture: mellum
    own_head: true
    config: {norm_topk_prob: $expert_weights_norm != false}
    metadata:
      attention.sliding_window: $sliding_window if sliding_attention in $layer_types else null
      expert_weights_norm: $norm_topk_prob
    names: {layer: {mixer: {permuted: $remove}}}

fuzz:
  unreachable:
    config.per_layer.mlp_layer_types if $layer < $first_k_dense_replace: no layer is dense by default
