# Qwen1.5-MoE and Qwen2-57B-A14B: routed experts beside a gated one that every token shares.
spec_version: 1
model_type: qwen2_moe
architectures: [Qwen2MoeForCausalLM]
extends: [parts/decoder, parts/windows, parts/experts, parts/gguf_experts]

config:
  defaults: {num_key_value_heads: 16, max_position_embeddings: 32768, qkv_bias: true,
             use_sliding_window: false, max_window_layers: 28, num_experts: 60, num_experts_per_tok: 4,
             shared_expert_intermediate_size: 5632, decoder_sparse_step: 1}
  if_null: {mlp_only_layers: []}
  per_layer:
    layer_types: sliding_attention if $use_sliding_window and $layer % 2 == 0 and $layer < $max_window_layers
      else full_attention
  derived:
    sliding_window: $sliding_window if $use_sliding_window else null
    sparse: $num_experts > 0 and $layer not in $mlp_only_layers and ($layer + 1) % $decoder_sparse_step == 0

layer:
  mixer: {bias: $qkv_bias, out_bias: false}
  ffn:
    bias: false
    match: $sparse
    cases:
      true: {shared: {width: $shared_expert_intermediate_size, output_gate: true}}

chat: {tool_format: json}

weights:
  safetensors:
    layer:
      ffn: {shared: {prefix: mlp.shared_expert}, shared_gate: mlp.shared_expert_gate}
  gguf:
    architecture: qwen2moe
    own_head: true
    config:
      norm_topk_prob: false
      qkv_bias: $shapes['blk.0.attn_q*.bias'] != null
    cautions:
      not $attention_bias: $remove
      $num_attention_heads * $head_dim == $hidden_size: llama.cpp needs heads that fill the hidden size here
    names: {layer: {mixer: {permuted: $remove}}}

fuzz:
  values: {num_key_value_heads: [1, 2, 3, 4, 6]}  # transformers accepts null, and then cannot run
