# Qwen3-VL: qwen3 with no window, beside a vision tower. On text, the three rotary axes all have the same position.
spec_version: 1
model_type: qwen3_vl
architectures: [Qwen3VLForConditionalGeneration]
extends: [parts/decoder, parts/qk_norm, towers/qwen3_vl]

config:
  section: text_config
  defaults: {num_key_value_heads: 32, head_dim: 128, rope_theta: 500000.0, max_position_embeddings: 128000,
             outer.tie_word_embeddings: false}

layer:
  ffn: {bias: false}

head: {tied: $outer.tie_word_embeddings}

chat: {tool_format: json, thinking: [<think>, </think>]}

weights:
  safetensors:
    prefix: model.language_model
    skip: [model.visual.*]
  gguf:
    architecture: qwen3vl
    inert: {n_deepstack_layers: for images only}
    metadata:
      rope.dimension_sections: $rope_sections
      n_deepstack_layers: len($outer.vision_config.deepstack_visual_indexes or [])
    cautions:
      not $attention_bias: llama.cpp has no bias on attention's output
    names: {layer: {mixer: {permuted: $remove}}}
