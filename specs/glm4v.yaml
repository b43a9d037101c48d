# GLM-4.1V: glm4 beside a vision tower. On text, the three rotary axes all have the same position.
spec_version: 1
model_type: glm4v
architectures: [Glm4vForConditionalGeneration]
extends: [parts/decoder, parts/partial_rope, parts/gguf_partial_rope, parts/gguf_skipped_drafts]

config:
  section: text_config
  defaults: {num_key_value_heads: 2, rms_norm_eps: 1e-5, max_position_embeddings: 32768,
             partial_rotary_factor: 1.0, outer.tie_word_embeddings: false}

layer:
  mixer: {norm: [before, after], bias: true, out_bias: false, rope: {layout: interleaved}}
  ffn: {norm: [before, after], bias: false}

head: {tied: $outer.tie_word_embeddings or $tie_word_embeddings}

weights:
  safetensors:
    prefix: model.language_model
    layer:
      mixer: {post_norm: post_self_attn_layernorm}
      ffn: {gate+up: mlp.gate_up_proj, post_norm: post_mlp_layernorm}
    skip: [model.visual.*]
  gguf:
    architecture: glm4
    when: $rope.dimension_sections and $config._qkv_bias
    metadata: {rope.dimension_sections: $rope_sections}
    names:
      layer:
        mixer:
          permuted:  # the channels that rotate are stored as two halves
            q | k:
              swap: ["max(int($head_dim * $rope_parameters.partial_rotary_factor) // 2, 1)", 2]
              every: $head_dim
        ffn: {gate: $remove, up: $remove, gate+up: ffn_up}

fuzz:
  values:
    head_dim: [$hidden_size // $num_attention_heads]  # transformers fails on any other
    rope_parameters:  # it needs sections that add up to the pairs that rotate
      - {rope_theta: 100.0, mrope_section: [$hidden_size // $num_attention_heads // 2 - 1, 1, 0]}
      - {partial_rotary_factor: 0.5, mrope_section: &half [$hidden_size // $num_attention_heads // 4 - 1, 0, 1]}
      - {rope_type: yarn, factor: 4.0, original_max_position_embeddings: 16, partial_rotary_factor: 0.5,
         mrope_section: *half}
