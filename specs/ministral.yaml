# Ministral 8B: mistral with a window in only some layers.
spec_version: 1
model_type: ministral
architectures: [MinistralForCausalLM]
extends: [mistral, parts/windows]

fuzz:
  always: [head_dim]  # transformers does not work it out
  values: {head_dim: [8, 16, 12, 24]}
  assume:
    $sliding_window: transformers makes a sliding mask even where no layer slides
