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
    match: $recurrent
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
  gguf:
    architecture: falcon-h1
    own_head: true  # the embedding and the head have different factors
    config:
      mamba_d_ssm: $ssm.inner_size
      mamba_rms_norm: $shapes['blk.0.ssm_norm.weight'] != null
      mamba_norm_before_gate: false
      projectors_bias: $shapes['blk.0.ssm_out.bias'] != null
      embedding_multiplier: 1.0
      lm_head_multiplier: 1.0
      attention_in_multiplier: 1.0
      attention_out_multiplier: 1.0
      key_multiplier: 1.0
      ssm_in_multiplier: 1.0
      ssm_out_multiplier: 1.0
      ssm_multipliers: [1.0, 1.0, 1.0, 1.0, 1.0]
      mlp_multipliers: [1.0, 1.0]
    folded: [embedding_multiplier, lm_head_multiplier, attention_in_multiplier, attention_out_multiplier,
             key_multiplier, ssm_in_multiplier, ssm_out_multiplier, ssm_multipliers, mlp_multipliers]
    fixed: {rope.dimension_count: $config.head_dim, rope.scaling.finetuned: $remove}
    derived: {rotary_width: $head_dim}
    metadata: {attention.head_count_kv: $num_key_value_heads}
    cautions:
      $scan_width == 2 * $hidden_size: $remove
      not $projectors_bias: llama.cpp has no biases on a state space's projections
      not $attention_bias: llama.cpp has no bias on the attention's output here
    names:
      stored_as: {embedding: $embedding_multiplier, head: $lm_head_multiplier}
      layer:
        mixer:
          state_space:
            stored_as:
              gate: $ssm_in_multiplier * at($ssm_multipliers or 1, 0)
              x: $ssm_in_multiplier * at($ssm_multipliers or 1, 1)
              b: $ssm_in_multiplier * at($ssm_multipliers or 1, 2)
              c: $ssm_in_multiplier * at($ssm_multipliers or 1, 3)
              step: $ssm_in_multiplier * at($ssm_multipliers or 1, 4)
              out: $ssm_out_multiplier
        attention:
          q+k+v: attn_qkv
          q: attn_q
          k: attn_k
          v: attn_v
          out: attn_output
          stored_as:
            q | v: $attention_in_multiplier
            k: $attention_in_multiplier * $key_multiplier
            out: $attention_out_multiplier
        ffn:
          norm: {name: ffn_norm, bare: true}
          stored_as: {gate: "$mlp_multipliers[0]", down: "$mlp_multipliers[1]"}
  mlx:  # its scales are multiplied into the weights
    stored_as: {embedding: $embedding_multiplier, head: $lm_head_multiplier}
    layer:
      mixer:
        state_space:
          stored_as:
            gate: $ssm_in_multiplier * ($ssm_multipliers[0] if $ssm_multipliers else 1)
            x: $ssm_in_multiplier * ($ssm_multipliers[1] if $ssm_multipliers else 1)
            b: $ssm_in_multiplier * ($ssm_multipliers[2] if $ssm_multipliers else 1)
            c: $ssm_in_multiplier * ($ssm_multipliers[3] if $ssm_multipliers else 1)
            step: $ssm_in_multiplier * ($ssm_multipliers[4] if $ssm_multipliers else 1)
            out: $ssm_out_multiplier
      attention: {stored_as: {q | k: $attention_in_multiplier, out: $attention_out_multiplier}}
      ffn: {stored_as: {gate: "$mlp_multipliers[0]", down: "$mlp_multipliers[1]"}}

fuzz:
  values: {mlp_multipliers: [[0.6, 1.7], [1.3, 0.4], null], mamba_d_ssm: [36, 24, 60, null]}
