# Olmo 3: OLMo 2 with a window in three layers of four.
spec_version: 1
model_type: olmo3
architectures: [Olmo3ForCausalLM]
extends: [olmo2, parts/windows, parts/rope_by_kind, parts/gguf_windows, parts/gguf_rope_by_kind]

config:
  defaults: {rope_theta: 500000.0}
  per_layer:
    layer_types: sliding_attention if ($layer + 1) % 4 else full_attention

weights:
  gguf:
    architecture: olmo2
    when: $attention.sliding_window
    config:
      _rope_by_kind:
        sliding_attention: {rope_theta: $rope.freq_base_swa or $config._rope.rope_theta}
    cautions:
      $rope_parameters.sliding_attention.rope_theta == $rope_settings.rope_theta: llama.cpp has one base for all layers

fuzz:
  assume:
    $sliding_window: transformers makes a sliding mask even where no layer slides
    $rope_theta == 500000 or sliding_attention not in $layer_types:
      transformers gives sliding layers the default base, whatever the old key says
