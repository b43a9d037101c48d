# EXAONE 4: norms after the branches. Where some layers slide, the others have no rotary positions.
spec_version: 1
model_type: exaone4
architectures: [Exaone4ForCausalLM]
extends: [parts/decoder, parts/post_norms, parts/qk_norm, parts/windows, parts/gguf_windows, parts/gguf_rope_table,
          parts/gguf_skipped_drafts]

config:
  defaults: {num_key_value_heads: 32, rms_norm_eps: 1e-5, sliding_window_pattern: 4}
  derived:
    pattern: $sliding_window_pattern  # a period, or letters for local and global: LLLG
    slides: ($layer + 1) % $pattern if is_number($pattern) else $pattern[$layer % len($pattern)] == L
  per_layer:
    layer_types: sliding_attention if $sliding_window and $slides else full_attention

layer:
  mixer:
    bias: false
    rope:
      match: $sliding_window and $layer_types[$layer] == full_attention
      cases: {true: null}
  ffn: {bias: false}

weights:
  gguf:
    architecture: exaone4
    cautions:
      (not $sliding_window) == ($num_hidden_layers != 64): llama.cpp slides in a model of 64 layers, and only then
    names: {layer: {mixer: {permuted: $remove}}}

fuzz:
  values: {sliding_window_pattern: [2, 4, 1, 3, LLG]}
  unreachable:
    config.derived.slides unless is_number($pattern): transformers takes letters only beside layer_types
