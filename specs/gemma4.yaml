# Gemma 4 beside its vision tower. The tower for sound is skipped.
spec_version: 1
model_type: gemma4
architectures: [Gemma4ForConditionalGeneration]
extends: [gemma4_text, parts/gemma4_wrapper, towers/gemma4]

weights:
  gguf: {architecture: gemma4, when: false}
