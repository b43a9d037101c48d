# dots.llm1: balanced experts, a norm on queries and keys, and a window in the later layers.
spec_version: 1
model_type: dots1
architectures: [Dots1ForCausalLM]
extends: [parts/decoder, parts/qk_norm, parts/windows, parts/balanced_experts, parts/gguf_expert_groups]

config:
  required: [intermediate_size, num_attention_heads, num_experts, num_experts_per_tok, n_shared_experts]
  defaults: {num_key_value_heads: 32, max_window_layers: 62, first_k_dense_replace: 0, norm_topk_prob: false,
             num_experts: $remove, num_experts_per_tok: $remove, n_shared_experts: $remove}
  per_layer:
    layer_types: sliding_attention if $sliding_window and $layer >= $max_window_layers else full_attention

layer:
  ffn: {bias: false}

weights:
  gguf:
    architecture: dots1
    own_head: true
    config: {sliding_window: null}
    cautions:
      $num_key_value_heads == $num_attention_heads: llama.cpp needs a key head for each query head here
    names: {layer: {mixer: {permuted: $remove}}}
