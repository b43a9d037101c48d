# Muse Glimmer, beside its vision tower: gated attention that slides, but for every fourth layer from the last,
# which sees all and has no positions.
spec_version: 1
model_type: muse_glimmer
architectures: [MuseGlimmerForConditionalGeneration]
extends: [parts/decoder, parts/post_norms, parts/windows]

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

fuzz:
  values:
    layer_rope_theta: [10000.0, 0]
    sliding_window: [4, 2, 7, 16, 17]  # transformers fails on null
