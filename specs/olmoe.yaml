# OLMoE: experts in every layer, and a norm across all heads' queries and keys.
spec_version: 1
model_type: olmoe
architectures: [OlmoeForCausalLM]
extends: [llama, parts/qk_norm, parts/experts, parts/gguf_experts]

config:
  defaults: {max_position_embeddings: 4096, rms_norm_eps: 1e-5, clip_qkv: null,
             num_experts: 64, num_experts_per_tok: 8}
  aliases: {num_experts: num_local_experts}
  derived: {moe_intermediate_size: $intermediate_size, mlp_bias: false}

layer:
  mixer: {qk_norm: all_heads, clip: $clip_qkv}

weights:
  gguf:
    architecture: olmoe
    own_head: true
    config: {norm_topk_prob: false}
    vectors: $remove
    cautions:
      $num_key_value_heads == $num_attention_heads: llama.cpp needs a key head for each query head here
    names: {layer: {mixer: {permuted: $remove}}}

fuzz:
  values: {head_dim: [$hidden_size // $num_attention_heads]}  # transformers sizes the norms for no other
