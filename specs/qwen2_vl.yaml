# Qwen2-VL's text model: qwen2. On text, the three rotary axes all have the same position.
# The published configs are flat, and those that transformers saves have a text_config.
spec_version: 1
model_type: qwen2_vl
architectures: [Qwen2VLForConditionalGeneration]
extends: qwen2

config:
  section: text_config
  defaults: {num_key_value_heads: 8, rms_norm_eps: 1e-5, rope_theta: 1000000.0, max_window_layers: 80,
             outer.tie_word_embeddings: false}
  constraints:
    $head_dim * $num_attention_heads == $hidden_size: the heads must make up the hidden size

head: {tied: $outer.tie_word_embeddings or $tie_word_embeddings}

weights:
  safetensors:
    prefix: [model, model.language_model]
    skip: [visual.*, model.visual.*, "*.rotary_emb.inv_freq"]
  gguf: {architecture: qwen2vl, metadata: {rope.dimension_sections: $rope_sections}}

fuzz:
  values:
    head_dim: [$hidden_size // $num_attention_heads]
    rope_parameters:  # transformers needs sections that add up to the pairs of a head
      - {type: mrope, mrope_section: &sections [$hidden_size // $num_attention_heads // 2 - 1, 1, 0]}
      - {rope_type: default, rope_theta: 100.0, mrope_section: *sections}
      - {rope_type: yarn, factor: 4.0, original_max_position_embeddings: 16, mrope_section: *sections}
