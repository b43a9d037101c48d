# Muse Glimmer, beside its vision tower: gated attention that slides, but for every fourth layer from the last,
# which sees all and has no positions.
spec_version: 1
model_type: muse_glimmer
architectures: [MuseGlimmerForConditionalGeneration]
extends: [parts/decoder, parts/post_norms, parts/windows, parts/gguf_windows]

config:
  section: text_config
  defaults: {num_key_value_heads: 2, head_dim: 128, hidden_activation: silu, sliding_window: 2048,
             rms_norm_eps: 1e-5, post_norm_eps: 1e-8, qk_scale_factor: 3.87, max_position_embeddings: 131072,
             output_multiplier: 0.19611613513818404, final_logit_softcapping: 20.0,
             outer.tie_word_embeddings: false}
  per_layer:
    layer_types: sliding_attention if ($num_hidden_layers - 1 - $layer) % 4 else full_attention
    layer_rope_theta: $rope_parameters.rope_theta if ($num_hidden_layers - 1 - $layer) % 4 else 0
  constraints:
    $layer_rope_theta[$layer] in [0, $rope_parameters.rope_theta]: a layer's base must be rope_theta, or 0 for none

norm: {zero_centered: true}

embedding: {norm: {weight: false}}

layer:
  mixer:
    norm: {before: true, after: {eps: $post_norm_eps}}
    qk_norm: {weight: false}
    scores: {factor: $qk_scale_factor}
    output_gate: {bias: false}
    match: $layer_rope_theta[$layer]
    cases: {false: {rope: null}}
  ffn: {norm: {before: true, after: {eps: $post_norm_eps}}, activation: $hidden_activation, bias: false}

final_norm: {zero_centered: false}

head: {tied: $outer.tie_word_embeddings, scale: $output_multiplier, soft_cap: $final_logit_softcapping}

weights:
  safetensors:
    prefix: model.language_model
    layer:
      mixer: {gate: self_attn.gate_proj}
      ffn: {norm: pre_feedforward_layernorm}
    skip: [model.vision_*]
  gguf:
    architecture: muse-glimmer
    when: false not in $config._norms_are_constant
    config:
      layer_rope_theta: $config.rope_parameters.rope_theta if $config._slides[$layer] else 0
      output_multiplier: $logit_scale
      final_logit_softcapping: $final_logit_softcapping or null
      # The file holds this factor as the gains of two norms.
      qk_scale_factor: ($vectors['blk.0.attn_q_norm.weight'] or [1.0])[0]
      _norms_are_constant: $vectors['blk.{layer}.attn_q_norm.weight']
        == repeat($config.qk_scale_factor, $config.head_dim)
        and $vectors['blk.{layer}.attn_k_norm.weight'] == repeat(1.0, $config.head_dim)
    vectors:
      blk.{layer}.attn_q_norm.weight: repeat($qk_scale_factor, $head_dim)
      blk.{layer}.attn_k_norm.weight: repeat(1.0, $head_dim)
    cautions:
      not $attention_bias: llama.cpp has no bias on attention's output
      $rope_settings.rope_type != linear and not $rope_is_yarn: llama.cpp does not stretch the sliding layers
    own_head: true
    names:
      layer:
        mixer: {gate: attn_gate, stored_as: {norm | post_norm: one_plus}}
        ffn: {stored_as: {norm | post_norm: one_plus}}
      skip: ["*.attn_[qk]_norm.weight"]

fuzz:
  values:
    layer_rope_theta: [10000.0, 0]
    sliding_window: [4, 2, 7, 16, 17]  # transformers fails on null
