# Gemma 3 beside its vision tower.
spec_version: 1
model_type: gemma3
architectures: [Gemma3ForConditionalGeneration]
extends: [gemma3_text, towers/gemma3]

config:
  section: text_config
  defaults: {outer.tie_word_embeddings: true}

head: {tied: $outer.tie_word_embeddings, soft_cap: $remove}

weights:
  safetensors:
    prefix: [language_model.model, model.language_model, language_model]
    head: [/language_model.lm_head, /lm_head]
    skip: ["*vision_tower.*", "*multi_modal_projector.*"]
  gguf: {architecture: gemma3, when: false}

fuzz:
  values:  # transformers cannot run with null
    outer.mm_tokens_per_image: [4]
    outer.image_token_index: [1, 1000]
