# SmolLM3: llama with no rotary positions in every fourth layer.
spec_version: 1
model_type: smollm3
architectures: [SmolLM3ForCausalLM]
extends: [parts/decoder, parts/windows]

config:
  defaults: {num_key_value_heads: 4, tie_word_embeddings: true, no_rope_layer_interval: 4,
             use_sliding_window: false, sliding_window: null,
             rope_theta: 2000000.0, max_position_embeddings: 32768}
  derived:
    rotates: $no_rope_layers[$layer]  # despite the name, 1 marks a layer that has them
  per_layer:
    no_rope_layers: 1 if ($layer + 1) % $no_rope_layer_interval else 0
    layer_types: sliding_attention if $use_sliding_window and $sliding_window and not $rotates
      else full_attention

layer:
  mixer:
    rope: {match: $rotates, cases: {false: null}}

chat: {tool_format: json, thinking: [<think>, </think>]}

weights:
  gguf:
    architecture: smollm3
    config:
      no_rope_layers: int($attention.rope_pattern[$layer] if $attention.rope_pattern else ($layer + 1) % 4 != 0)
    metadata:
      attention.rope_pattern: $rotates != 0
    cautions:
      not ($attention_bias or $mlp_bias): llama.cpp has no biases here
      (not $rotates) == ($layer % 4 == 3): llama.cpp leaves out the rotation in every fourth layer, and only there
