# Gemma 4 with no towers: images and sound are projected straight into the text model.
spec_version: 1
model_type: gemma4_unified
architectures: [Gemma4UnifiedForConditionalGeneration]
extends: [gemma4_unified_text, parts/gemma4_wrapper]

weights:
  gguf: {architecture: gemma4, when: false}
