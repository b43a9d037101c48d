# LFM3: gated short convolutions between layers of gated attention, full or sliding, with norms on both sides.
spec_version: 1
model_type: lfm3
architectures: [Lfm3ForCausalLM]
extends: [parts/decoder, parts/qk_norm, parts/rope_by_kind_only, parts/gguf_short_convolution, parts/gguf_windows,
          parts/gguf_rope_by_kind]

config:
  defaults: {num_key_value_heads: 4, head_dim: 128, sliding_window: 256, conv_L_cache: 7, conv_bias: false,
             use_sandwich_norm: true, use_attention_gate: true, norm_eps: 1e-5, max_position_embeddings: 128000,
             rope_theta: 1000000.0, tie_word_embeddings: true}
  if_null:
    rope_parameters:
      full_attention: {rope_type: proportional, rope_theta: 1000000.0, partial_rotary_factor: 0.5}
      sliding_attention: {rope_type: default, rope_theta: 10000.0}
  aliases: {norm_eps: rms_norm_eps}
  per_layer:
    layer_types: full_attention if $layer % 4 == 2 else conv if $layer % 2 or $layer == 0 else sliding_attention
  rope_by_kind:
    full_attention: {rope_theta: $rope_theta}
    sliding_attention: {rope_theta: $rope_theta}

norm: {eps: $norm_eps}

layer:
  mixer:
    norm: {before: true, after: $use_sandwich_norm}
    output_gate: {match: $use_attention_gate, cases: {true: {over: per_head, bias: false}}}
    match: $layer_types[$layer]
    cases:
      conv: {block: short_convolution, conv_taps: $conv_L_cache, bias: $conv_bias}
      full_attention: {}
      sliding_attention: {window: $sliding_window}
  ffn: {norm: {before: true, after: $use_sandwich_norm}, activation: silu, bias: false}

weights:
  safetensors:
    final_norm: embedding_norm
    layer:
      mixer:
        norm: operator_norm
        post_norm: post_operator_norm
        gate: [self_attn.gate_proj, self_attn.g_proj]
        short_convolution: {prefix: conv, in_gate+out_gate+x: in_proj, conv: conv, out: out_proj}
      ffn: {norm: ffn_norm, post_norm: post_ffn_norm, gate: feed_forward.w1, up: feed_forward.w3, down: feed_forward.w2}
  gguf:
    architecture: lfm3
    config:
      layer_types: conv if not $config._kv_heads[$layer] else sliding_attention if $config._slides[$layer]
        else full_attention
      use_sandwich_norm: $shapes['blk.0.post_ffw_norm.weight'] != null
      use_attention_gate: $shapes['blk.*.attn_gate.weight'] != null
    vectors:
      rope_freqs.weight: rope_divisors($rope_settings, $head_dim) if full_attention in $layer_types else null
    cautions:
      $use_attention_gate: llama.cpp needs the attention's gate here
      sliding_attention in $layer_types: llama.cpp needs a sliding layer here
      not $attention_bias: llama.cpp has no bias on the attention's output here
    names:
      layer:
        mixer: {gate: attn_gate}
