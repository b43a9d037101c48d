# EXAONE 4.5: EXAONE 4 beside a vision tower.
spec_version: 1
model_type: exaone4_5
architectures: [Exaone4_5_ForConditionalGeneration]
extends: exaone4

config:
  section: text_config
  defaults: {outer.tie_word_embeddings: false}
  fixed: {model_type: [exaone4, exaone4_5_text]}

head: {tied: $outer.tie_word_embeddings}

weights:
  safetensors:
    prefix: model.language_model
    skip: [model.visual.*, mtp.*]  # the vision tower and the draft head
  gguf: {architecture: exaone4, when: false}
