# Gemma 4 beside its vision and audio towers.
spec_version: 1
model_type: gemma4
architectures: [Gemma4ForConditionalGeneration]
extends: [gemma4_text, parts/gemma4_wrapper]

weights:
  gguf: {architecture: gemma4, when: false}
