# Qwen 1.5, 2 and 2.5: llama with biases on the queries, keys and values, and a window in the later layers.
spec_version: 1
model_type: qwen2
architectures: [Qwen2ForCausalLM]
extends: [parts/decoder, parts/windows]

config:
  defaults: {num_key_value_heads: 32, max_position_embeddings: 32768, use_sliding_window: false,
             max_window_layers: 28}
  derived:
    sliding_window: $sliding_window if $use_sliding_window else null
  per_layer:
    layer_types: sliding_attention if $sliding_window and $layer >= $max_window_layers else full_attention

layer:
  mixer: {bias: true, out_bias: false}
  ffn: {bias: false}

chat: {tool_format: json}

weights:
  gguf:
    architecture: qwen2
    cautions:
      $heads_add_up: llama.cpp needs heads that add up to the hidden size
    names: {layer: {mixer: {permuted: $remove}}}
