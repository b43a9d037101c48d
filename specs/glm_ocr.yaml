# GLM-OCR: glm4v with no biases, and with a draft head after its last layer.
spec_version: 1
model_type: glm_ocr
architectures: [GlmOcrForConditionalGeneration]
extends: glm4v

config:
  defaults: {num_key_value_heads: 8, max_position_embeddings: 131072, num_nextn_predict_layers: 1}

layer:
  mixer: {bias: false}

weights:
  safetensors:
    draft_layers: $num_nextn_predict_layers
  gguf: {architecture: glm4, when: $rope.dimension_sections and not $config._qkv_bias}

fuzz:
  values:
    head_dim: [8, 16, 12, 24, 40]
    rope_parameters:  # transformers needs sections that add up to the pairs that rotate
      - {rope_theta: 100.0, mrope_section: &all [$head_dim // 2 - 1, 1, 0]}
      - {partial_rotary_factor: 0.5, mrope_section: [$head_dim // 4 - 1, 0, 1]}
      - {rope_type: yarn, factor: 4.0, original_max_position_embeddings: 16, mrope_section: *all}
