# Llama 4 Scout and Maverick, beside their vision tower.
spec_version: 1
model_type: llama4
architectures: [Llama4ForConditionalGeneration]
extends: llama4_text

config:
  section: text_config

weights:
  safetensors:
    prefix: language_model.model
    head: /language_model.lm_head
    skip: [vision_model.*, multi_modal_projector.*]
  gguf: {architecture: llama4, when: false}
