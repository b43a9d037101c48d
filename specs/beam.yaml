# Beam: gated attention and experts between pairs of norms, in a stream that keeps its size at every depth.
spec_version: 1
model_type: beam
architectures: [BeamForCausalLM]
extends: [parts/decoder, parts/qk_norm, parts/windows, parts/post_norms, parts/balanced_experts, parts/mlp_layer_types,
          parts/gguf_expert_groups, parts/gguf_windows]

config:
  defaults: {num_key_value_heads: 8, head_dim: 128, sliding_window: 512, max_position_embeddings: 8192,
             num_experts: 256, num_experts_per_tok: 8, moe_intermediate_size: 2560, n_group: 8, topk_group: 4,
             routed_scaling_factor: 2.5, final_logit_softcapping: 30.0,
             rope_parameters.sliding_attention: {}, rope_parameters.full_attention: null}
  rope_by_kind: {sliding_attention: {}, full_attention: {}}
  per_layer:
    layer_types: full_attention if $layer % 6 == 5 or $layer == $num_hidden_layers - 1 else sliding_attention
  derived:
    first_k_dense_replace: 3
    rotary: ($rope_parameters.full_attention if $layer_types[$layer] == full_attention
             else $rope_parameters.sliding_attention) != null
    terms: 2 * $layer + 2  # in the stream once this layer's attention has joined it, the embedding included
  fixed: {rope_scaling: null}  # rotary settings go by kind only

layer:
  mixer:
    norm: [before, after]
    branch_scale: 1 / sqrt($terms)
    skip_scale: sqrt(1 - 1 / $terms)
    output_gate: {bias: false, head_bias: true}
    match: $rotary
    cases:
      true: {rope: {settings: "$rope_parameters[$layer_types[$layer]]"}}
      false: {rope: null, scores: {temperature: {form: power, gain: 0.1, period: 2048, offset: 1}}}
  ffn:
    norm: [before, after]
    branch_scale: 1 / sqrt($terms + 1)
    skip_scale: sqrt(1 - 1 / ($terms + 1))
    bias: false
    match: $sparse
    cases:
      true: {shared: $remove}

head: {soft_cap: $final_logit_softcapping}

weights:
  safetensors:
    layer:
      mixer: {gate: self_attn.gate_proj, gate_bias: self_attn.gate_bias}
      ffn: {norm: pre_feedforward_layernorm}
  gguf:
    architecture: beam
    config:
      final_logit_softcapping: $final_logit_softcapping or null
      _rope_by_kind:
        sliding_attention: {rope_type: default, rope_theta: $rope.freq_base_swa or $rope.freq_base or 10000.0}
      rope_parameters: $config._rope_by_kind
    fixed: {rope.scaling.type: none, rope.scaling.factor: 1.0}
    derived: {rope_settings: $rope_parameters.sliding_attention}
    metadata: {attention.temperature_scale: 0.1, attention.temperature_length: 2048}
    cautions:
      sliding_attention in $layer_types: llama.cpp needs a sliding layer here
    names:
      layer:
        mixer: {gate: attn_gate, gate_bias: attn_gate.bias, permuted: $remove}

fuzz:
  assume:
    $layer_types[$layer] not in $rope_parameters or $rope_parameters[$layer_types[$layer]][truncate] != false:
      transformers does not look for it under a kind
