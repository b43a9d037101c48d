# Qwen2.5-VL: Qwen2-VL's text model, beside a tower that looks at tiles.
spec_version: 1
model_type: qwen2_5_vl
architectures: [Qwen2_5_VLForConditionalGeneration]
extends: [qwen2_vl, towers/qwen2_5_vl]

weights:
  gguf: {architecture: qwen2vl, when: false}
