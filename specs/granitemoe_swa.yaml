# Granite MoE with sinks, a window in three layers of four, and a rotary base for each layer: 0 for none.
spec_version: 1
model_type: granitemoe_swa
architectures: [GraniteMoeSWAForCausalLM]
extends: [granitemoeshared, parts/windows]

config:
  defaults: {sliding_window: 128}
  per_layer:
    layer_types: sliding_attention if $layer % 4 else full_attention
    layer_rope_theta: $rope_parameters.rope_theta

layer:
  mixer:
    scores: {sinks: true}
    rope:
      base: $layer_rope_theta[$layer]
      match: $layer_rope_theta[$layer]
      cases: {false: null}

weights:
  safetensors:
    layer:
      mixer: {sinks: self_attn.sinks}

fuzz:
  values: {layer_rope_theta: [10000.0, 0, 100.0]}
  assume:
    $sliding_window: transformers makes a sliding mask even where no layer slides
