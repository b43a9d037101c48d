# Ministral 8B: mistral with a window in only some layers.
spec_version: 1
model_type: ministral
architectures: [MinistralForCausalLM]
extends: mistral

fuzz:
  always: [head_dim]  # transformers does not work it out
  values: {head_dim: [8, 16, 12, 24]}
  assume:
    $sliding_window: transformers makes a sliding mask even where no layer slides
    $layer_types[$layer] == (sliding_attention if $sliding_window else full_attention): $remove
  unreachable:
    config.per_layer.layer_types unless $sliding_window: transformers cannot run without a window
