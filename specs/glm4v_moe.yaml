# GLM-4.5V and 4.6V: glm4_moe with no norm on queries and keys, beside a vision tower.
spec_version: 1
model_type: glm4v_moe
architectures: [Glm4vMoeForConditionalGeneration]
extends: [parts/decoder, parts/partial_rope, parts/balanced_experts, parts/gguf_glm4_moe]

config:
  section: text_config
  defaults: {num_key_value_heads: 8, max_position_embeddings: 65536, rms_norm_eps: 1e-5, attention_bias: true,
             partial_rotary_factor: 0.5, num_experts: 128, num_experts_per_tok: 8, num_nextn_predict_layers: 1,
             outer.tie_word_embeddings: false}
  fixed: {use_qk_norm: false}

layer:
  mixer: {out_bias: false}
  ffn: {bias: false}

head: {tied: $outer.tie_word_embeddings or $tie_word_embeddings}

weights:
  safetensors:
    prefix: model.language_model
    skip: [model.visual.*]
  gguf:
    architecture: glm4moe
    when: false
    derived: {sections: $rope_parameters.mrope_section}
    metadata:
      rope.dimension_sections: $sections and [$sections[0], $sections[1], $sections[2], 0]

fuzz:
  values:
    head_dim: [8, 16, 12, 24, 40]
    rope_parameters:  # transformers needs sections that add up to the pairs that rotate
      - {rope_theta: 100.0, mrope_section: &half [$head_dim // 4 - 1, 0, 1]}
      - {partial_rotary_factor: 1.0, mrope_section: [$head_dim // 2 - 1, 1, 0]}
      - {rope_type: yarn, factor: 4.0, original_max_position_embeddings: 16, mrope_section: *half}
    output_router_logits: [false]  # with no sparse layer, transformers cannot work out its balancing loss
