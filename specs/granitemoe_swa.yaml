# Granite MoE with sinks, a window in three layers of four, and a rotary base for each layer: 0 for none.
spec_version: 1
model_type: granitemoe_swa
architectures: [GraniteMoeSWAForCausalLM]
extends: [granitemoeshared, parts/windows, parts/gguf_windows]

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
  gguf:
    architecture: granite_swa
    when: $expert_count
    config:
      layer_rope_theta: $config.rope_parameters.rope_theta
        if not $attention.rope_pattern or $attention.rope_pattern[$layer] else 0
    metadata:
      attention.rope_pattern: $layer_rope_theta[$layer] != 0
      rope.freq_base: max($layer_rope_theta) or $rope_settings.rope_theta
    names:
      layer:
        ffn:
          shared: {gate: $remove, up: $remove, gate+up: ffn_up_shexp}

fuzz:
  values: {layer_rope_theta: [10000.0, 0, 100.0]}
  assume:
    $sliding_window: transformers makes a sliding mask even where no layer slides
