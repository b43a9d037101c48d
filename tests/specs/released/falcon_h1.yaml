# Falcon-H1: Mamba-2 and attention side by side in every layer, with a fixed scale on nearly everything.
spec_version: 1
model_type: falcon_h1
architectures: [FalconH1ForCausalLM]
extends: bamba

config:
  defaults: {max_position_embeddings: 8192, mamba_d_ssm: 1024, projectors_bias: false,
             mamba_rms_norm: false, mamba_norm_before_gate: true, ssm_multipliers: null,
             embedding_multiplier: 1.0, lm_head_multiplier: 1.0,
             ssm_in_multiplier: 1.0, ssm_out_multiplier: 1.0,
             attention_in_multiplier: 1.0, attention_out_multiplier: 1.0, key_multiplier: 1.0}
  if_null: {mamba_d_ssm: $mamba_expand * $hidden_size, mlp_multipliers: [1.0, 1.0]}
  derived: {recurrent: true, scan_width: $mamba_d_ssm, partial_rotary_factor: $remove}

embedding: {scale: $embedding_multiplier}

layer:
  mixer:
    cases:
      true:
        input_scale: $ssm_in_multiplier
        branch_scale: $ssm_out_multiplier
        out_bias: $projectors_bias or false
        projection_scales: $ssm_multipliers
        out_norm: {match: $mamba_rms_norm, cases: {true: {before_gate: $mamba_norm_before_gate}}}
  attention:
    parallel: true
    norm: shared
    input_scale: $attention_in_multiplier
    branch_scale: $attention_out_multiplier
    block: attention
    heads: $num_attention_heads
    kv_heads: $num_key_value_heads
    head_dim: $head_dim
    bias: $attention_bias
    rope: {settings: $rope_parameters}
    scores: {factor: $key_multiplier}
  ffn: {gate_scale: "$mlp_multipliers[0]", branch_scale: "$mlp_multipliers[1]"}

head: {scale: $lm_head_multiplier}

weights:
  safetensors:
    layer:
      attention: {prefix: self_attn, q: q_proj, k: k_proj, v: v_proj, out: o_proj}

fuzz:
  values: {mlp_multipliers: [[0.6, 1.7], [1.3, 0.4], null], mamba_d_ssm: [36, 24, 60, null]}
